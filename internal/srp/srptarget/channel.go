package srptarget

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsitarget"
	"github.com/millrace-storage/millrace/internal/srp"
)

var errOverrun = errors.New("the host sent more requests than it had credits for")

// channel is one connection, and belongs to its loop.
type channel struct {
	scsitarget.Queue
	scsitarget.RDMA
	open            bool
	immediateOffset int
	owed            int32 // the credits of aborted tasks, which return with the next response
	command         srp.Command
	sense           [scsi.SenseSize]byte
	encoded         [maxResponse]byte
}

func (c *channel) Received(m engine.Message) {
	var err error
	switch unit := m.Data; {
	case !c.open:
	case len(unit) < srp.CommonSize:
		err = srp.ErrMalformed
	case unit[0] == srp.TypeCommand:
		err = c.submit(unit)
	case unit[0] == srp.TypeFunction:
		err = c.manage(unit)
	case unit[0] == srp.TypeLogout:
		err = engine.ErrFinished
	default:
		err = fmt.Errorf("SRP: unknown information unit %#x", unit[0])
	}
	if err != nil {
		c.Conn.Close(err)
	}
}

func (c *channel) Closed(cause error) {
	c.Stop()
	c.Queue.Closed(cause)
}

var attributes = [8]scsitarget.Attribute{srp.HeadOfQueue: scsitarget.HeadOfQueue, srp.Ordered: scsitarget.Ordered}

func (c *channel) submit(unit []byte) error {
	command := &c.command
	err := command.Parse(unit, c.immediateOffset)
	if err != nil && !errors.Is(err, srp.ErrUnsupported) {
		return err
	} else if c.Active() >= credits {
		return errOverrun
	}
	t := c.NewTask()
	t.CDB, t.LUN, t.Tag, t.Attribute = command.CDB, command.LUN, command.Tag, attributes[command.Attribute]
	t.Expected, t.Outbound, t.Remote = command.Length, command.Outbound, append(t.Remote, command.Memory...)
	if err != nil {
		t.Refuse()
	} else {
		c.Submit(t, command.Immediate)
	}
	return nil
}

func (c *channel) encode(r *srp.Response) []byte {
	r.Credits, c.owed = 1+c.owed, 0
	return r.Append(c.encoded[:0])
}

func (c *channel) Respond(t *scsitarget.Task, data rdma.Local) {
	r := srp.Response{Tag: t.Tag, Status: t.Result.Status(), Outbound: t.Outbound, Residual: t.Residual(), Sense: t.AppendSense(c.sense[:0])}
	c.Answer(t, data, c.encode(&r))
}

func (c *channel) Drop(*scsitarget.Task) { c.owed++ }

var functions = map[uint8]scsitarget.Function{
	1: scsitarget.AbortTask, 2: scsitarget.AbortTaskSet, 4: scsitarget.AbortTaskSet, 8: scsitarget.ResetUnit,
}

// codes has zero, "complete", for a task that is not there.
var codes = map[scsitarget.Outcome]uint8{scsitarget.NotSupported: 4, scsitarget.NoSuchUnit: 5, scsitarget.Rejected: 5}

func (c *channel) manage(unit []byte) error {
	f, err := srp.ParseFunction(unit)
	if err != nil {
		return err
	}
	c.Manage(functions[f.Code], f.LUN, f.Task, func(outcome scsitarget.Outcome) {
		if !c.Conn.Closing() {
			c.Conn.Send(c.encode(&srp.Response{Tag: f.Tag, Code: codes[outcome], HasCode: true}), rdma.Local{}, nil)
		}
	})
	return nil
}
