package scsihost

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/scsi"
)

const (
	keepAliveInterval = 2 * time.Second
	// keepAliveTimeout bounds how long a dead path goes unnoticed.
	keepAliveTimeout = 5 * time.Second
)

var errSilent = fmt.Errorf("the server has answered nothing for %v", keepAliveTimeout)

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

// endIfSilent ends the connection if the target answers nothing for a while, until stop. On a slow network a
// keep-alive may wait for much longer behind other commands' data.
func (c *Conn) endIfSilent() (stop func()) {
	v := c.Endpoint.Vector
	var timer reactor.Timer
	var look reactor.Func
	seen := ^uint64(0)
	look = func() {
		if seen == c.answers {
			c.Endpoint.Close(errSilent)
		} else {
			seen = c.answers
			v.StartTimer(&timer, keepAliveTimeout, look)
		}
	}
	v.Call(look)
	return func() { v.Call(func() { v.StopTimer(&timer) }) }
}

func (l *link) check(c *Conn, changed bool) error {
	defer c.endIfSilent()()
	ctx := context.Background()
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
