package nfsclient

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
)

const depth = 128

var errShrunk = fmt.Errorf("%w: the file has become shorter", initiator.ErrOutOfRange)

// channel carries a port's requests. It belongs to the port's loop.
type channel struct {
	driver  *driver
	path    *initiator.Path
	port    *initiator.Port
	conn    *rpcclient.Conn
	resized func(int64)
	slots   [depth]slot
	// committer sends the COMMITs that nobody has asked for, to keep the journal short.
	committer  slot
	committing bool
}

type slot struct {
	rpcclient.Call
	channel *channel
	tag     int
	request *initiator.Request
	done    int    // bytes of its Data
	mark    uint64 // of the journal, when its COMMIT was sent
}

func newChannel(d *driver, path *initiator.Path, port *initiator.Port) *channel {
	c := &channel{driver: d, path: path, port: port, resized: path.Resized}
	for tag := range c.slots {
		s := &c.slots[tag]
		s.channel, s.tag, s.Handler = c, tag, s
	}
	c.committer.channel, c.committer.Handler = c, (*committer)(&c.committer)
	c.committer.request = &initiator.Request{Op: initiator.Flush}
	return c
}

func (c *channel) Issue(tag int, r *initiator.Request) bool {
	s := &c.slots[tag]
	s.request, s.done = r, 0
	if r.Op == initiator.Write || r.Op == initiator.Flush {
		uncommitted, mark, lost := c.driver.journal.state()
		if s.mark = mark; lost != nil || c.driver.root.Type != nfs.Regular && r.Op == initiator.Flush {
			c.port.Complete(tag, lost)
			return true
		}
		if uncommitted >= commitAt && r.Op == initiator.Write && !c.committing {
			c.committing, c.committer.mark = true, mark
			c.committer.send()
		}
		if uncommitted >= 2*commitAt && r.Op == initiator.Write {
			return false
		}
	}
	s.send()
	return true
}

// send makes the call for what is left of the request.
func (s *slot) send() {
	d, r := s.channel.driver, s.request
	begin := func(number uint32) {
		d.begin(&s.Message, 0, procedure(number))
		s.Message.Opaque(d.root.handle)
		s.Out, s.In, s.SkipToData, s.MaxReply = nil, nil, skipToReadData, 0
	}
	switch rest, offset := r.Data[s.done:], r.Offset+int64(s.done); r.Op {
	case initiator.Read:
		begin(nfs.Read)
		encodeRange(&s.Message, offset, len(rest))
		s.In = rest
	case initiator.Write:
		stable := uint32(nfs.Unstable)
		if r.FUA {
			stable = nfs.FileSync
		}
		begin(nfs.Write)
		encodeWrite(&s.Message, offset, len(rest), stable)
		s.Out = rest
	case initiator.Flush:
		begin(nfs.Commit)
		encodeRange(&s.Message, 0, 0)
	default:
		r.Command.(*command).encode(d, &s.Call)
	}
	s.channel.conn.Start(&s.Call)
}

// errUnfinished says that a reply does not end its request.
var errUnfinished = errors.New("the request goes on")

func (s *slot) Replied(results *oncrpc.Reader, err error) {
	c, r := s.channel, s.request
	s.Out, s.In = nil, nil
	switch {
	case err != nil:
	case r.Op == initiator.Custom:
		err = rpcclient.Decode(results, r.Command.(*command).decodeResults)
	default:
		err = rpcclient.Decode(results, s.decode)
	}
	switch {
	case err == nil:
		c.port.Complete(s.tag, nil)
	case errors.Is(err, errUnfinished):
		s.send()
	case errors.Is(err, errVerifier): // the request stays in flight, and so is sent again afterwards
		c.path.Fail(err)
	case errors.Is(err, nfs.TryLater):
		if command, ok := r.Command.(*command); ok {
			command.xid = 0
		}
		c.port.RetryLater(s.tag, nfs.TryLater)
	default:
		c.port.Complete(s.tag, c.driver.advise(explain(err)))
	}
}

func (s *slot) decode(results *oncrpc.Reader) error {
	r, journal := s.request, &s.channel.driver.journal
	if status := nfs.Status(results.Uint32()); status != nfs.OK {
		if r.Op == initiator.Flush && status != nfs.TryLater {
			journal.settle(s.mark, 0, false)
		}
		return status
	}
	switch rest := r.Data[s.done:]; r.Op {
	case initiator.Read:
		if s.done += s.Placed; decodeRead(results, s.Placed) && s.done < len(r.Data) {
			return errShrunk
		}
	case initiator.Write:
		n, committed, verifier := decodeWrite(results, len(rest))
		if r.FUA && committed == nfs.Unstable {
			results.Fail()
		}
		if results.Bad || !journal.record(r.Offset+int64(s.done), rest[:n], committed != nfs.Unstable, verifier, s.channel.resized) {
			return errVerifier
		}
		s.done += n
	default:
		if verifier := decodeCommit(results); !journal.settle(s.mark, verifier, !results.Bad) {
			return errVerifier
		}
		return nil
	}
	if s.done < len(r.Data) {
		return errUnfinished
	}
	return nil
}

type committer slot

func (m *committer) Replied(results *oncrpc.Reader, err error) {
	if err == nil {
		err = rpcclient.Decode(results, (*slot)(m).decode)
	}
	if err != nil {
		m.channel.path.Fail(fmt.Errorf("COMMIT: %w", err))
		return
	}
	m.channel.committing = false
	m.channel.port.Resume()
}
