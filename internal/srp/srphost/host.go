// Package srphost is the SRP initiator. Each queue is one channel of one session.
package srphost

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
	"github.com/millrace-storage/millrace/internal/srp"
)

// Options are the URL parameters of SRP.
var Options = []string{"initiator_port"}

const (
	maxRequest  = srp.ImmediateOffset + 8<<10
	maxResponse = 512
	receives    = scsihost.Depth + 4
)

type binding struct {
	target    srp.PortID
	initiator *srp.PortID // nil for a new one on each link

	mu    sync.Mutex
	route *engine.Route // the only one that a chosen initiator port may use
}

// NewDriver implements protocol.Protocol.
func NewDriver(t initiator.Target) (initiator.Driver, error) {
	d, err := scsihost.NewDriver(t)
	if err != nil {
		return nil, err
	}
	b := &binding{target: srp.PortOf(d.Target)}
	if t.Options.Has("initiator_port") {
		id, ok := srp.ParsePortID(t.Options.Get("initiator_port"))
		if b.initiator = &id; !ok {
			return nil, errors.New("initiator_port is 32 hexadecimal digits")
		}
	}
	d.Binding = b
	return d, nil
}

func (b *binding) Name(_ context.Context, path *initiator.Path) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.route == nil {
		b.route = &path.Route
	}
	if b.initiator != nil && *b.route != path.Route {
		return "", errors.New("initiator_port allows only one path, since each login would end the other's session")
	}
	return b.target.String(), nil
}

func (b *binding) Sessions(int) int {
	if b.initiator != nil {
		return 0 // the new link's own login has ended it
	}
	return 1
}

func (b *binding) Dial(ctx context.Context, c *scsihost.Conn, l scsihost.Login) error {
	login := srp.Login{
		Formats: srp.Formats, Flags: srp.FlagImmediate, MaxRequest: maxRequest, ImmediateOffset: srp.ImmediateOffset,
		Initiator: l.Nonce, Target: b.target,
	}
	if b.initiator != nil {
		login.Initiator = *b.initiator
	}
	if l.Index > 0 {
		login.Flags |= srp.FlagMultiChannel
	}
	ch := &channel{Conn: c}
	_, granted, err := l.Vector.Dial(ctx, l.Route, engine.Options{
		PrivateData: srp.Marshal(login), ReadsIn: scsihost.Depth,
		SendDepth: 2 * receives, ReceiveDepth: receives, ReceiveSize: maxResponse, Realm: l.Realm,
		Attach: func(conn *engine.Conn) engine.Handler {
			c.Endpoint, c.RDMA, c.Transport = &conn.Endpoint, conn, ch
			return ch
		},
	})
	if err != nil {
		return explain(err)
	}
	accept, err := srp.Unmarshal[srp.Accept](granted.PrivateData)
	if err != nil || accept.Type != srp.TypeAccept || accept.Credits < 1 || accept.MaxRequest < srp.CommandSize+16 {
		err = initiator.ProtocolError("its answer to the SRP login is not usable")
		c.End(err)
		return err
	}
	l.Vector.Call(func() {
		if ch.credits += int(accept.Credits); accept.Flags&srp.FlagImmediate != 0 {
			c.MaxImmediate = int(min(accept.MaxRequest, maxRequest)) - srp.ImmediateOffset
		}
	})
	return nil
}

func explain(err error) error {
	refusal, ok := errors.AsType[*rdma.RejectedError](err)
	if !ok {
		return err
	}
	switch reject, short := srp.Unmarshal[srp.Reject](refusal.PrivateData); {
	case short != nil || reject.Type != srp.TypeReject:
		return err
	case reject.Reason == srp.ReasonNoSuchPort:
		return fmt.Errorf("%w: the server has no such target port", initiator.ErrNotFound)
	case reject.Reason == srp.ReasonChannelLimit:
		return fmt.Errorf("%w: the server does not allow this host over SRP", initiator.ErrDenied)
	default:
		return fmt.Errorf("%w: %w", err, reject.Reason)
	}
}

// channel is one connection, and belongs to its loop.
type channel struct {
	*scsihost.Conn
	credits  int
	command  srp.Command
	memory   [1]rdma.Remote
	response srp.Response
	encoded  [srp.ImmediateOffset]byte
}

func (ch *channel) HasCredit() bool { return ch.credits > 0 }

// Logout only disconnects, as Linux does: its target logs an error for the information unit.
func (ch *channel) Logout() { ch.Endpoint.Close(engine.ErrFinished) }

func (ch *channel) Send(c *scsihost.Command) {
	ch.credits--
	ch.command = srp.Command{Tag: uint64(c.Tag), LUN: ch.LUN, CDB: c.CDB, Outbound: c.Outbound}
	var data rdma.Local
	switch {
	case len(c.Data) == 0:
	case c.Immediate:
		data, ch.command.Immediate = c.Lease.Local, c.Data
	default:
		ch.memory[0], ch.command.Memory = c.Lease.Remote, ch.memory[:]
	}
	ch.RDMA.Send(ch.command.Append(ch.encoded[:0]), data, nil)
}

func (ch *channel) Received(m engine.Message) {
	switch unit := m.Data; {
	case len(unit) < srp.CommonSize:
		ch.Violation("an information unit of %d bytes", len(unit))
	case unit[0] == srp.TypeResponse:
		ch.completed(unit)
	case unit[0] == srp.TypeCreditRequest:
		ch.acknowledge(unit, srp.TypeCreditResponse)
	case unit[0] == srp.TypeEventRequest:
		ch.acknowledge(unit, srp.TypeEventResponse)
	case unit[0] == srp.TypeTargetLogout:
		ch.Endpoint.Close(errors.New("the server logged this host out"))
	default:
		ch.Violation("unknown information unit %#x", unit[0])
	}
	ch.Pump()
}

func (ch *channel) acknowledge(request []byte, kind uint8) {
	ch.credits += int(srp.Credits(request))
	ch.RDMA.Send(srp.AppendCommon(ch.encoded[:0], kind, srp.Tag(request)), rdma.Local{}, nil)
}

func (ch *channel) completed(unit []byte) {
	r := &ch.response
	if err := r.Parse(unit); err != nil || r.Code != 0 {
		ch.Violation("a response is malformed, or says that a command was")
	} else if c := ch.InFlight(r.Tag); c != nil {
		ch.credits += int(r.Credits)
		ch.Complete(c, scsi.ParseResult(r.Status, r.Sense), r.Residual)
	}
}
