// Package scsihost drives a SCSI disk over any transport.
package scsihost

import (
	"context"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
)

// Depth is the most requests in flight on one connection. One more tag is for the host's own commands.
const Depth = 128

// Transport is all that differs between SRP, iSER and iSCSI. It is called on the connection's loop.
type Transport interface {
	// HasCredit reports whether the target takes another command. Once it does again, call Conn.Pump.
	HasCredit() bool
	Send(c *Command)
	// Logout says goodbye, and ends the connection now or upon the answer.
	Logout()
}

// Command is one tag's command.
type Command struct {
	Tag      int
	CDB      scsi.CDB
	Data     []byte
	Outbound bool
	// On RDMA, Lease holds the data: to be sent with the command if it is Immediate.
	Lease     engine.Lease
	Immediate bool
	// Moved and SentAt are the TCP transport's own.
	Moved  int
	SentAt uint64

	conn       *Conn
	sent       bool
	thenFlush  bool
	parameters [24]byte
}

type outcome struct {
	result scsi.Result
	moved  int
}

// Conn is one connection. Apart from exec and End, it belongs to that connection's loop.
type Conn struct {
	LUN scsi.LUN
	// The transport sets these as it attaches. RDMA is nil on TCP.
	Endpoint     *engine.Endpoint
	Transport    Transport
	RDMA         *engine.Conn
	MaxImmediate int

	commands [Depth + 1]*Command
	ready    fifo.Queue[*Command] // those that wait for a credit
	answers  uint64               // counts completions
	replies  chan outcome
	io       *channel // nil until requests may flow
	failed   func(error)
	cause    error // why it has ended
}

// NewConn returns a connection for a transport to attach to. It tells failed when it ends.
func NewConn(lun scsi.LUN, failed func(error)) *Conn {
	return &Conn{LUN: lun, failed: failed, replies: make(chan outcome, 1)}
}

func (c *Conn) command(tag int) *Command {
	if c.commands[tag] == nil {
		c.commands[tag] = &Command{Tag: tag, conn: c}
	}
	return c.commands[tag]
}

// InFlight returns the command that a target names. If there is none it ends the connection, and returns nil.
func (c *Conn) InFlight(tag uint64) *Command {
	if tag > Depth || c.commands[tag] == nil || !c.commands[tag].sent {
		c.Violation("it names task %#x, which is not in flight", tag)
		return nil
	}
	return c.commands[tag]
}

// Violation ends the connection to a target that breaks the rules.
func (c *Conn) Violation(format string, args ...any) {
	c.Endpoint.Close(initiator.ProtocolError(format, args...))
}

func (c *Conn) start(command *Command) {
	if c.RDMA != nil && len(command.Data) > 0 {
		access := rdma.RemoteWrite
		if command.Immediate = command.Outbound && len(command.Data) <= c.MaxImmediate; command.Immediate {
			access = 0
		} else if command.Outbound {
			access = rdma.RemoteRead
		}
		if !c.RDMA.Lease(&command.Lease, command.Data, access, (*leased)(command)) {
			return
		}
	}
	(*leased)(command).Finished(nil)
}

type leased Command

func (l *leased) Finished(err error) {
	if err == nil {
		l.conn.ready.Push((*Command)(l))
		l.conn.Pump()
	}
}

// Pump sends the commands that there are credits for.
func (c *Conn) Pump() {
	for c.ready.Len() > 0 && c.cause == nil && c.Transport.HasCredit() {
		command := c.ready.Pop()
		command.sent = true
		c.Transport.Send(command)
	}
}

// Complete ends a command. The residual is positive for data that did not move.
func (c *Conn) Complete(command *Command, result scsi.Result, residual int64) {
	if result.Class() == scsi.Recovered {
		result = scsi.Good
	}
	c.answers++
	moved := 0
	if result == scsi.Good {
		moved = int(max(int64(len(command.Data))-max(residual, 0), 0))
	}
	whole := moved == len(command.Data) && (residual == 0 || moved == 0)
	command.Lease.Return(moved)
	if command.sent, command.Data = false, nil; command.Tag == Depth {
		c.replies <- outcome{result, moved}
	} else {
		c.io.completed(command, result, whole)
	}
}

// Closed implements both kinds of handler.
func (c *Conn) Closed(cause error) {
	c.cause = cause
	for _, command := range c.commands {
		if command != nil {
			command.Lease.Return(0)
			command.Data = nil
		}
	}
	c.failed(cause)
}

// exec runs a command off the loop, one at a time, and returns the data that it brought.
func (c *Conn) exec(ctx context.Context, cdb scsi.CDB, room int) ([]byte, error) {
	data := make([]byte, room)
	c.Endpoint.Vector.Call(func() {
		if command := c.command(Depth); c.cause == nil {
			command.CDB, command.Data = cdb, data
			c.start(command)
		}
	})
	reply, err := c.Endpoint.Await(ctx, c.replies)
	if err == nil && reply.result != scsi.Good {
		err = reply.result
	}
	return data[:reply.moved], err
}

// End closes the connection and waits, off the loop.
func (c *Conn) End(cause error) { c.Endpoint.Shut(cause) }
