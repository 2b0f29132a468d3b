package millrace

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// retirement is the draining, flushing and closing of a disk or a folder that hosts no longer see. It runs
// on a goroutine of its own, since storage may hang.
type retirement struct {
	name string
	done chan struct{}
	err  error // after done
}

// retire runs under the server's lock.
func (s *Server) retire(name string, finish func() error) *retirement {
	r := &retirement{name: name, done: make(chan struct{})}
	s.retiring = append(s.retiring, r)
	go func() {
		defer close(r.done)
		if r.err = finish(); r.err != nil {
			s.log.Error("closing failed", "volume", name, "cause", r.err)
		}
	}()
	return r
}

// withdraw disconnects a volume's hosts, and retires its storage.
func (s *Server) withdraw(v *served) (all []*retirement) {
	s.catalog.Withdraw(v.name)
	release := s.network.releaser(v.name)
	if v.folder != "" {
		return append(all, s.retire(v.name, release))
	}
	_ = release() // only a folder has anything to flush there
	for _, d := range v.disks {
		all = append(all, s.retire(d.Name, d.close))
	}
	return all
}

func (s *Server) forgetRetired() {
	s.retiring = slices.DeleteFunc(s.retiring, func(r *retirement) bool { return isDone(r.done) })
}

func (r *retirement) wait(ctx context.Context) error {
	select {
	case <-r.done:
	case <-ctx.Done():
	}
	if !isDone(r.done) {
		return fmt.Errorf("volume %s still has I/O in flight: %w", r.name, ctx.Err())
	}
	return r.err
}

func waitRetired(ctx context.Context, all []*retirement) (err error) {
	for _, r := range all {
		err = errors.Join(err, r.wait(ctx))
	}
	return err
}

func isDone(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
