package millrace_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestReloadAndStatusAnswerBesideAHungBackend(t *testing.T) {
	t.Parallel()
	hung := &stuckStorage{entered: make(chan struct{}, 16), released: make(chan struct{})}
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M"}, {Name: "hung", Backend: hung}}})
	r.keepBusy("mem")
	device := r.open("hung", "")
	go func() { _, _ = device.WriteAtContext(t.Context(), make([]byte, 512), 0) }()
	<-hung.entered
	r.config.Volumes = append(r.config.Volumes, millrace.Volume{Source: "null:1M"})
	r.reload("hung trouble", "null added")

	r.config.Volumes = slices.Delete(r.config.Volumes, 1, 2)
	r.reload("hung removed", "hung trouble")
	if err := r.Add(t.Context(), millrace.Volume{Name: "hung", Backend: hung}); err == nil {
		t.Error("the volume came back while an old write could still land")
	}
	close(hung.released)
	testbed.Must(t, r.Remove(t.Context(), "hung"))
	testbed.Must(t, r.Add(t.Context(), millrace.Volume{Name: "hung", Backend: hung}))
}

func TestCloseFlushesTheRestBesideAHungBackend(t *testing.T) {
	t.Parallel()
	hung := &stuckStorage{entered: make(chan struct{}, 16), released: make(chan struct{})}
	defer close(hung.released)
	config := millrace.Config{Volumes: []millrace.Volume{{Name: "hung", Backend: hung}}}
	others := &stuckStorage{entered: make(chan struct{}, 8), released: make(chan struct{})}
	close(others.released)
	for i := range cap(others.entered) {
		config.Volumes = append(config.Volumes, millrace.Volume{Name: fmt.Sprint("v", i), Backend: others})
	}
	r := serveReloadable(t, config)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for range cap(others.entered) { // each one's flush
			<-others.entered
		}
	}()
	if err := r.Close(ctx); err == nil || !strings.Contains(err.Error(), "volume hung still has I/O") {
		t.Errorf("got %v", err)
	}
}

// stuckStorage hangs in every write, flush and growth until it is released.
type stuckStorage struct{ entered, released chan struct{} }

func (s *stuckStorage) Size() int64                            { return 1 << 20 }
func (s *stuckStorage) Grow(int64) error                       { return s.Flush() }
func (s *stuckStorage) ReadAt(p []byte, _ int64) (int, error)  { clear(p); return len(p), nil }
func (s *stuckStorage) WriteAt(p []byte, _ int64) (int, error) { return len(p), s.Flush() }

func (s *stuckStorage) Flush() error {
	s.entered <- struct{}{}
	<-s.released
	return nil
}
