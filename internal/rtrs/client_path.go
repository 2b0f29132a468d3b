package rtrs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	// maxDescriptors is the most that Linux's server can send with chunks of its default size.
	maxDescriptors = 2048
	// controlDepth has room for a reply, heartbeats and their answers.
	controlDepth = 6
	// maxConnDepth bounds the requests in flight on one connection.
	maxConnDepth    = 512
	exchangeTimeout = 30 * time.Second
)

// ClientPath is one path of a client, from Connect until it is closed.
type ClientPath struct {
	// Conns has a connection for each of the path's ports.
	Conns []*ClientConn
	// News has a value when a Millrace server has announced a change.
	News chan struct{}

	connectReply
	session *ClientSession
	id      uuid.UUID
	route   engine.Route
	vector  *engine.Vector
	fail    func(error)
	realm   *engine.Realm
	permits *permits
	control *ClientConn
	chunks  []rdma.Remote // an entry belongs to whoever holds the chunk

	answers   chan error // of the info request and of user messages
	answered  bool       // under session.exchanging
	forgotten chan struct{}
}

// Connect opens a path with a connection for user messages, and one for each port, polled or not.
func (s *ClientSession) Connect(ctx context.Context, path *initiator.Path) (*ClientPath, error) {
	p := &ClientPath{
		session: s, id: uuid.New(), route: path.Route, vector: path.Control, fail: path.Fail, realm: s.engine.NewRealm(rdma.RemoteWrite),
		News: make(chan struct{}, 1), answers: make(chan error, 1), forgotten: make(chan struct{}),
	}
	if err := p.connect(ctx, path); err != nil {
		p.Close()
		return nil, err
	}
	s.add(p)
	return p, nil
}

func (p *ClientPath) connect(ctx context.Context, path *initiator.Path) (err error) {
	s := p.session
	request := connectRequest{
		count: 1 + len(path.Ports), reconnects: uint16(path.Attempt), path: p.id, session: s.id, mayCreate: s.mayCreate(p.route),
	}
	var accepted []byte
	if p.control, accepted, err = p.dial(ctx, p.vector, request, controlDepth, infoReplySize+descriptorSize*maxDescriptors); err != nil {
		return err
	}
	reply, err := decodeConnectReply(accepted)
	switch {
	case err != nil:
		return err
	case reply.errno != 0 || reply.flags&flagNewKeys != 0 && reply.depth > maxDescriptors:
		return fmt.Errorf("cannot use a server with %d keyed chunks and status %d", reply.depth, int(reply.errno))
	}
	permits, err := s.agree(reply.depth)
	if err != nil {
		return err
	}
	p.vector.Call(func() { p.connectReply, p.permits, p.control.consumer = reply, permits, (*controlConsumer)(p) })
	for _, port := range path.Ports {
		request.index++
		c, _, err := p.dial(ctx, port.Vector, request, p.Depth(), newKeySize)
		if err != nil {
			return err
		}
		p.Conns = append(p.Conns, c)
	}
	err = p.await(ctx, func() { p.control.conn.Send(encodeInfoRequest(s.name), rdma.Local{}, nil) })
	if err != nil && ctx.Err() == nil && errors.Is(err, initiator.ErrDisconnected) {
		return fmt.Errorf("the server refused session %q (%s): if another device has that name, choose another sessname, "+
			"since every device, and above all one with poll queues, has its session to itself", s.name, err.Error())
	}
	return err
}

func (p *ClientPath) dial(ctx context.Context, v *engine.Vector, request connectRequest, depth, receiveSize int) (*ClientConn, []byte, error) {
	c := &ClientConn{path: p, isControl: request.index == 0, spare: noChunk}
	_, accepted, err := v.Dial(ctx, p.route, engine.Options{
		PrivateData: request.encode(), SendDepth: 4 * depth, ReceiveDepth: depth, ReceiveSize: receiveSize, Realm: p.realm,
		Attach: func(conn *engine.Conn) engine.Handler {
			c.conn = conn
			return c
		},
	})
	if c.conn != nil && !c.conn.Caps.Immediate {
		c.conn.Shut(ErrNoImmediate)
		return nil, nil, fmt.Errorf("%s: %w", c.conn.Caps.Name, ErrNoImmediate)
	}
	if err != nil {
		return nil, nil, explainRefusal(err, c.conn != nil && c.conn.Caps.Software)
	}
	return c, accepted.PrivateData, nil
}

// Depth returns how many requests one connection may have in flight.
func (p *ClientPath) Depth() int { return min(p.depth-1, maxConnDepth) }

// MaxData returns the most bytes of data in one request.
func (p *ClientPath) MaxData() int { return p.maxData }

// Fabric returns what carries the path.
func (p *ClientPath) Fabric() engine.Fabric { return p.control.conn.Fabric }

// Gone is closed when the path has failed or been closed.
func (p *ClientPath) Gone() <-chan struct{} { return p.control.conn.Gone() }

// Forgotten is closed, after Close, when nothing that was in flight on the path can start on the server.
func (p *ClientPath) Forgotten() <-chan struct{} { return p.forgotten }

// Exchange sends a user message and waits. With a reply to fill it travels as a read, otherwise as a write.
// A refusal is a bare unix.Errno. A message that goes unanswered ends the path.
func (p *ClientPath) Exchange(ctx context.Context, message, reply []byte) error {
	select {
	case p.session.exchanging <- struct{}{}:
	case <-p.Gone():
		return initiator.ErrDisconnected
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-p.session.exchanging }()
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout) // only from here: another path may have held it up
	defer cancel()
	err := p.await(ctx, func() { p.control.start(controlChunk, 0, message, reply, reply == nil) })
	if _, refused := err.(unix.Errno); err == nil || refused { //nolint:errorlint // a wrapped one is the transport's
		p.answered = true
	} else if !p.answered && ctx.Err() == nil && p.Fabric() == engine.Software {
		return fmt.Errorf("the server hung up at the first request (%s): %w", err.Error(), ErrNoImmediate)
	}
	return err
}

// await runs send on the control connection's loop, and waits for the answer.
func (p *ClientPath) await(ctx context.Context, send func()) error {
	c := p.control
	p.vector.Call(func() {
		if !c.conn.Closing() {
			send()
		}
	})
	answer, err := c.conn.Await(ctx, p.answers)
	if err != nil {
		return fmt.Errorf("%w: %w", initiator.ErrDisconnected, err)
	}
	return answer
}

// answer drops what nobody has asked for.
func (p *ClientPath) answer(err error) {
	select {
	case p.answers <- err:
	default:
	}
}

// informed takes the info reply.
func (p *ClientPath) informed(message []byte) (err error) {
	if p.permits == nil || p.chunks != nil {
		return errors.New("an RTRS message has no immediate data")
	}
	if p.chunks, err = decodeInfoReply(message, p.geometry); err == nil {
		p.control.heartbeat.start(p.control.conn)
	}
	p.answer(err)
	return err
}

type controlConsumer ClientPath

func (*controlConsumer) Resume() {}

func (c *controlConsumer) Replied(_ int, errno unix.Errno) {
	if errno != 0 {
		(*ClientPath)(c).answer(errno)
	} else {
		(*ClientPath)(c).answer(nil)
	}
}

// Close ends all connections, and waits until no request's data is in use.
func (p *ClientPath) Close() {
	s := p.session
	s.remove(p)
	for _, c := range p.Conns {
		c.conn.End(engine.ErrFinished)
	}
	if p.control != nil {
		p.control.conn.Shut(engine.ErrFinished)
	}
	var stranded []int
	for _, c := range p.Conns {
		<-c.conn.Gone()
		stranded = append(stranded, c.stranded...)
	}
	p.realm.Release()
	if len(stranded) == 0 {
		close(p.forgotten)
	} else {
		s.background.Go(func() { s.reclaim(p, stranded) })
	}
}
