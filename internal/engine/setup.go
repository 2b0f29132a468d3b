package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/rdma/iwarp"
)

// Options describes one end of an RDMA connection.
type Options struct {
	rdma.Params
	// SendDepth is the size of the send queue. Posts beyond it wait.
	SendDepth int
	// ReceiveDepth is how many messages the peer may send unanswered, and ReceiveSize the longest, which may
	// be zero. An SRQ stands in where it can, and then longer messages can arrive too.
	ReceiveDepth, ReceiveSize int
	// PeerCannotRetry says that the peer fails if a card has no receive posted, so that it needs its own.
	PeerCannotRetry bool
	// Realm holds what the peer may address. Without one it can address nothing.
	Realm *Realm
	// Attach runs on the loop, before any message can arrive. Once it has, the handler's Closed will follow,
	// even if the handshake fails. The accepting end posts nothing before its first message.
	Attach func(*Conn) Handler
}

// Incoming is a request for an RDMA connection. The service calls Accept or Reject, once.
type Incoming struct {
	Peer   access.Peer
	Offer  rdma.Params // as the requester sees it
	Device rdma.Device
	engine *Engine
	link   rdma.Link
}

// Accept puts the connection on the vector with the fewest. If it cannot, it rejects the request with refusal.
func (in *Incoming) Accept(options Options, refusal []byte) (*Conn, error) {
	e := in.engine
	placement, err := e.Place(in.Peer.Remote.Addr().String(), in.Device.Caps().Vectors)
	var c *Conn
	if err == nil {
		c, err = placement.Vector.newConn(in.link, in.Peer, placement, &options)
	}
	if err != nil {
		placement.Leave()
		in.Reject(refusal, err)
		return nil, err
	}
	ctx, cancel := context.WithTimeout(e.setup, HandshakeTimeout)
	defer cancel()
	return c.finishSetup(in.link.Accept(ctx, options.Params))
}

// Reject refuses the request, and logs the cause.
func (in *Incoming) Reject(privateData []byte, cause error) {
	in.engine.logRefusal(in.Peer, cause)
	in.link.Reject(privateData)
	in.link.Close()
}

func (e *Engine) logRefusal(peer access.Peer, cause error) {
	e.Log.Warn("connection refused", "peer", peer.Remote, "port", peer.Local.Port(), "cause", cause)
}

// Dial connects over RDMA, and returns the acceptor's parameters. A refusal is an *rdma.RejectedError.
func (v *Vector) Dial(ctx context.Context, route Route, options Options) (*Conn, rdma.Params, error) {
	link, err := route.resolve(ctx)
	if err != nil {
		return nil, rdma.Params{}, err
	}
	return v.Connect(ctx, link, options)
}

// Connect is Dial for a link that the caller has resolved. It takes over the link, also when it fails.
func (v *Vector) Connect(ctx context.Context, link rdma.Link, options Options) (*Conn, rdma.Params, error) {
	peer := access.Peer{User: access.UnknownUser}
	peer.Local, peer.Remote = link.Addresses()
	c, err := v.newConn(link, peer, Placement{}, &options)
	if err != nil {
		link.Close()
		return nil, rdma.Params{}, err
	}
	accepted, err := link.Connect(ctx, options.Params)
	c, err = c.finishSetup(err)
	return c, accepted, err
}

// resolve picks the provider. Only the absence of a card leads to software, never a card's failure.
func (r Route) resolve(ctx context.Context) (rdma.Link, error) {
	if r.Fabric == Hardware || r.Fabric != Software && !r.Remote.Addr().IsLoopback() {
		cards, err := LoadCards()
		if err == nil {
			var link rdma.Link
			if link, err = cards.Dial(ctx, r.Local, r.Remote); !errors.Is(err, rdma.ErrNoDevice) {
				return link, err
			}
		}
		if r.Fabric == Hardware {
			return nil, err
		}
	}
	return iwarp.Dialer{}.Dial(ctx, r.Local, r.Remote)
}

func (c *Conn) finishSetup(err error) (*Conn, error) {
	close(c.setup)
	if err != nil {
		c.Shut(err)
		return nil, err
	}
	return c, nil
}

// newConn builds the queues off the loop, and attaches the connection on it. A failure leaves nothing behind.
// The receives are in place when it returns, since an iWARP card ends a connection whose message finds none.
func (v *Vector) newConn(link rdma.Link, peer access.Peer, placement Placement, options *Options) (*Conn, error) {
	e := v.engine
	if !e.hold() {
		return nil, ErrClosed
	}
	c := &Conn{link: link, Device: link.Device(), Caps: link.Device().Caps(), setup: make(chan struct{})}
	c.Peer, c.placement, c.Fabric = peer, placement, Hardware
	if c.Caps.Software {
		c.Fabric = Software
	}
	realm := options.Realm
	if realm == nil {
		realm = e.realmFor(c.Caps, peer.Remote.Addr())
	} else {
		realm.hold()
	}
	c.cleanup = realm.Release
	options.ReadsIn, options.ReadsOut = min(options.ReadsIn, c.Caps.MaxReads), min(options.ReadsOut, c.Caps.MaxReads)

	domain, err := realm.domain(c.Device)
	if err == nil {
		c.init(v, realm.pool(v, c.Device, domain), c)
		err = c.buildQueues(domain, realm == e.shared, options)
	}
	if err != nil {
		c.releaseQueues()
		c.cleanup()
		e.busy.Done()
		return nil, err
	}
	v.Call(func() {
		c.cq.attach(c)
		if c.receives != nil {
			v.counters.ReceiveBytes += len(c.receives.memory)
			c.receives.postAll(c.qp, idPrivateReceive|c.id)
		}
		c.handler = options.Attach(c)
		c.join()
	})
	return c, nil
}

func (c *Conn) buildQueues(domain rdma.Domain, sharedDomain bool, options *Options) error {
	v, caps := c.Vector, c.Caps
	receiveDepth := options.ReceiveDepth
	if receiveDepth > caps.MaxQueue {
		return fmt.Errorf("a connection needs %d receives, but %s allows %d: lower the queue depth", receiveDepth, caps.Name, caps.MaxQueue)
	}
	c.sendDepth = min(options.SendDepth, caps.MaxQueue)
	config := rdma.QPConfig{Loop: v.Loop, Domain: domain, SendDepth: c.sendDepth, ReceiveDepth: receiveDepth, Stopped: c.stopped}
	useSRQ := !v.engine.config.PrivateReceives && options.ReceiveSize <= SharedReceiveSize && caps.MaxSRQ > 0 &&
		(caps.Software || sharedDomain && caps.WaitsForReceive && !options.PeerCannotRetry)

	v.setupMu.Lock()
	defer v.setupMu.Unlock()
	station := v.station(c.Device)
	var err error
	if useSRQ {
		srq, err := station.sharedReceives()
		if err != nil {
			return err
		}
		config.SRQ, receiveDepth = srq.shared, 0
	} else if c.receives, err = newReceiveRing(domain, receiveDepth, options.ReceiveSize); err != nil {
		return err
	}
	// Unsignaled sends count too: they complete when the connection fails.
	if c.cq, err = station.reserve(c.sendDepth+receiveDepth, useSRQ); err != nil {
		return err
	}
	c.reserved, config.CQ = c.sendDepth+receiveDepth, c.cq.queue
	if c.qp, err = c.link.NewQP(config); err != nil {
		return err
	}
	c.number = c.qp.Number()
	c.binder, _ = c.qp.(rdma.Binder)
	return nil
}

// releaseQueues undoes as much of buildQueues as was done, once there is no QP.
func (c *Conn) releaseQueues() {
	if c.receives != nil {
		c.receives.free()
	}
	if c.cq != nil {
		c.Vector.setupMu.Lock()
		defer c.Vector.setupMu.Unlock()
		c.cq.station.unreserve(c.cq, c.reserved)
	}
}
