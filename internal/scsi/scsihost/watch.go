package scsihost

import (
	"context"
	"errors"
	"time"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/scsi"
)

const (
	keepAliveInterval = 2 * time.Second
	// keepAliveTimeout bounds how long a dead path goes unnoticed.
	keepAliveTimeout = 5 * time.Second
)

func (l *link) askForRefresh() {
	select {
	case l.refresh <- struct{}{}:
	default:
	}
}

// watch notices a dead path and follows the disk's size, until the first connection is gone.
func (l *link) watch() {
	c, ticker := l.conns[0], time.NewTicker(keepAliveInterval)
	defer ticker.Stop()
	for changed := false; ; {
		select {
		case <-c.Endpoint.Gone():
			return
		case <-l.refresh:
			changed = true
		case <-ticker.C:
		}
		hasCredit := false
		if c.Endpoint.Vector.Call(func() { hasCredit = c.Transport.HasCredit() }); !hasCredit {
			continue // the requests that have used the credits up have a timeout of their own
		}
		if err := l.check(c, changed); err != nil {
			l.path.Fail(err)
			return
		}
		changed = false
	}
}

// whileAnswering returns a context that ends once the target has answered nothing for a while. On a slow
// network a keep-alive may wait for much longer behind other commands' data.
func (c *Conn) whileAnswering() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	var before, now uint64
	c.Endpoint.Vector.Call(func() { now = c.answers })
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(keepAliveTimeout):
			}
			if c.Endpoint.Vector.Call(func() { before, now = now, c.answers }); before == now {
				cancel(context.DeadlineExceeded)
			}
		}
	}()
	return ctx, func() {
		cancel(nil)
		<-done
	}
}

func (l *link) check(c *Conn, changed bool) error {
	ctx, cancel := c.whileAnswering()
	defer cancel()
	_, err := c.exec(ctx, scsi.CDB{scsi.OpTestUnitReady}, 0)
	switch result, answered := errors.AsType[scsi.Result](err); {
	case err != nil && !answered, mayBeReplaced(result):
		return err
	case !changed && result.Class() != scsi.UnitAttention:
		return nil
	}
	now, err := c.probe(ctx)
	switch {
	case errors.Is(err, initiator.ErrReserved):
	case err != nil:
		return err
	case now.info.ID != l.disk.info.ID || now.blockShift != l.disk.blockShift:
		return errors.New("the logical unit was replaced")
	default:
		l.path.Resized(now.info.Size)
	}
	return nil
}
