package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// HandshakeTimeout bounds each half of a peer's arrival: until its transport is up, and from there until
// the protocol calls Established.
const HandshakeTimeout = 10 * time.Second

// loanPause follows a loan that has faulted, which can only end its connection. The peer's retry is then copied,
// and so gets an error of its own instead of ending the next connection too.
const loanPause = time.Minute

// ErrFinished is the cause of an orderly close.
var ErrFinished = errors.New("the connection was closed")

var errNoLogin = errors.New("the peer did not log in in time")

// Endpoint is what RDMA and TCP connections have in common. Its methods are for the loop, except End, Shut and Gone.
type Endpoint struct {
	Vector *Vector
	Peer   access.Peer
	Fabric Fabric // empty for TCP
	Share  Share

	transport   transport
	placement   Placement
	keepsPlace  bool // the transport leaves the placement, later
	login       reactor.Timer
	established bool
	references  int // the transport, each claimed buffer and each Hold
	gone        chan struct{}
	ending      error  // set before gone is closed
	cleanup     func() // runs off the loop, last of all
}

type transport interface {
	end(cause error)
	canLend() bool
}

// init prepares an endpoint for which the engine is already held.
func (e *Endpoint) init(v *Vector, buffers *pool, t transport) {
	e.Vector, e.transport, e.references, e.gone = v, t, 1, make(chan struct{})
	e.Share.endpoint, e.Share.pool = e, buffers
}

// join puts the endpoint on its vector, once its transport can be ended.
func (e *Endpoint) join() {
	v := e.Vector
	v.endpoints[e] = struct{}{}
	if e.placement.Vector != nil { // accepted, not dialled
		v.StartTimer(&e.login, HandshakeTimeout, reactor.Func(func() { e.Close(errNoLogin) }))
	}
	if v.ending {
		e.Close(ErrClosed)
	}
}

// Established says that an accepted peer has logged in, and may stay.
func (e *Endpoint) Established() {
	e.established = true
	e.Vector.StopTimer(&e.login)
}

// Close ends the connection. Its handler's Closed follows, never during the call. Only the first cause counts.
func (e *Endpoint) Close(cause error) { e.transport.end(cause) }

// End is Close for any goroutine, on any loop or none. It does not wait.
func (e *Endpoint) End(cause error) { e.Vector.Post(reactor.Func(func() { e.Close(cause) })) }

// Shut is End for a goroutine off the loops, and waits until the connection is gone.
func (e *Endpoint) Shut(cause error) {
	e.End(cause)
	<-e.gone
}

// Await waits, off the loops, for what a connection's handler sends on a channel. If ctx ends first, the
// connection does too. With no answer, it returns why the connection ended, once that touches no more memory.
func (e *Endpoint) Await[T any](ctx context.Context, from <-chan T) (answer T, err error) {
	select {
	case answer = <-from:
		return answer, nil
	case <-ctx.Done():
		e.Shut(fmt.Errorf("the server did not answer: %w", ctx.Err()))
		return answer, e.ending
	case <-e.gone:
	}
	select {
	case answer = <-from: // a server may hang up right behind it
		return answer, nil
	default:
		return answer, e.ending
	}
}

// Gone is closed after the handler's Closed has returned.
func (e *Endpoint) Gone() <-chan struct{} { return e.gone }

// CanLend reports whether data may be sent from any memory that stays unchanged until the loop's
// AfterFlush tasks, marked as Lent, at less cost than copying it to a buffer.
func (e *Endpoint) CanLend() bool {
	return e.transport.canLend() && int64(e.Vector.Now()) >= e.Vector.engine.loansResume.Load()
}

// Hold keeps the vector and the realm alive, beyond the end of the connection, until Unhold.
func (e *Endpoint) Hold() { e.references++ }

// Unhold undoes Hold.
func (e *Endpoint) Unhold() {
	if e.references--; e.references == 0 {
		go func() {
			if e.cleanup != nil {
				e.cleanup()
			}
			e.Vector.engine.busy.Done()
		}()
	}
}

// leave runs once the transport touches no more memory. It ends with the handler's last call.
func (e *Endpoint) leave(cause error, closed func(error)) {
	v := e.Vector
	v.StopTimer(&e.login)
	delete(v.endpoints, e)
	if !e.keepsPlace {
		e.placement.Leave()
	}
	e.Share.closed = true
	(*refuser)(&e.Share).Run()
	if errors.Is(cause, unix.EFAULT) {
		cause = fmt.Errorf("a file shrank while its data was being sent: %w", cause)
		v.engine.loansResume.Store(int64(v.Now() + loanPause))
	}
	if e.placement.Vector != nil && !orderly(cause) {
		v.engine.Log.Warn("connection ended", "peer", e.Peer.Remote, "port", e.Peer.Local.Port(), "cause", cause)
	}
	closed(cause)
	e.ending = cause
	close(e.gone)
	e.Unhold()
}

func orderly(cause error) bool {
	for _, usual := range []error{ErrFinished, ErrClosed, io.EOF, unix.ECONNRESET, unix.EPIPE} {
		if errors.Is(cause, usual) {
			return true
		}
	}
	return false
}
