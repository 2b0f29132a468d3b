package control

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace/internal/state"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestServersShareADeepFolder(t *testing.T) {
	dir, other := state.Dir(filepath.Join(t.TempDir(), strings.Repeat("deep/", 40))), state.Dir(t.TempDir())
	handlers := Handlers{"answer": func() (any, error) { return 42, nil }, "fail": func() (any, error) { return nil, errors.New("why") }}
	first, err := Listen(dir, handlers)
	testbed.Must(t, err)
	defer first.Close()
	second, err := Listen(dir, handlers)
	testbed.Must(t, err)
	defer second.Close()
	second.Advertise(other)
	if len(Find(dir)) != 2 || len(Find(other)) != 1 {
		t.Fatalf("found %v and %v", Find(dir), Find(other))
	}
	if info, err := os.Stat(first.Path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is not private: %v, %v", info, err)
	}
	if got, err := Ask[int](t.Context(), Find(other)[0], "answer"); got != 42 || err != nil {
		t.Errorf("got %d, %v", got, err)
	}
	for command, want := range map[string]string{"fail": "why", "other": "does not know"} {
		if _, err := Ask[int](t.Context(), first.Path, command); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", command, err)
		}
	}

	testbed.Must(t, second.socket.Close()) // as when it is killed
	testbed.Eventually(t, "it is forgotten", func() bool { return len(Find(dir)) == 1 && len(Find(other)) == 0 })
	if _, err := os.Lstat(second.Path); err == nil {
		t.Error("a dead server's socket was left")
	}
}
