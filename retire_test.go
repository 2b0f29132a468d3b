package millrace

import (
	"errors"
	"testing"
)

func TestRemoveReportsAFolderThatCouldNotBeFlushed(t *testing.T) {
	server, err := Serve(t.Context(), Config{
		Volumes: []Volume{{Name: "share", Source: t.TempDir()}}, Protocols: []string{"nfs"}, Ports: map[string]int{"nfs": 0}, StateDir: t.TempDir(),
	})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close(t.Context())
	nfs, lost := server.network.services[0].target, errors.New("the last sync failed")
	release := nfs.Release
	nfs.Release = func(name string) error { return errors.Join(release(name), lost) }
	if err := server.Remove(t.Context(), "share"); !errors.Is(err, lost) {
		t.Errorf("got %v", err)
	}
}
