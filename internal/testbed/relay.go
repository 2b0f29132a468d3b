package testbed

import (
	"io"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Relay forwards loopback connections to a server, and can break them as a network would.
type Relay struct {
	// URL is the server's, by way of the relay.
	URL string
	// Address is the relay's own.
	Address string

	budget  atomic.Int64 // bytes until a fault; negative for none
	freezes atomic.Bool  // that fault is not a cut
	mu      sync.Mutex
	down    bool
	conns   map[net.Conn]chan struct{} // a frozen one has a channel, which Thaw closes
	edits   []byte                     // see Garble
	passed  int                        // since the last edit
}

// NewRelay relays to the server in a URL that has a port, until the test ends.
func NewRelay(tb testing.TB, serverURL string) *Relay {
	tb.Helper()
	u, err := url.Parse(serverURL)
	Must(tb, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(tb, err)
	server := u.Host
	u.Host = listener.Addr().String()
	r := &Relay{URL: u.String(), Address: u.Host, conns: map[net.Conn]chan struct{}{}}
	r.budget.Store(-1)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			upstream := r.connect(client, server)
			if upstream == nil {
				_ = client.Close()
				continue
			}
			running.Go(func() { r.forward(client, upstream, garbled{r, upstream}) })
			running.Go(func() { r.forward(upstream, client, client) })
		}
	})
	tb.Cleanup(func() {
		_ = listener.Close()
		r.SetDown(true)
		r.Thaw()
		running.Wait()
	})
	return r
}

// connect returns nil if the relay refuses, or the server does.
func (r *Relay) connect(client net.Conn, server string) net.Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.down {
		return nil
	}
	upstream, err := net.Dial("tcp", server)
	if err != nil {
		return nil
	}
	r.conns[client], r.conns[upstream] = nil, nil
	return upstream
}

func (r *Relay) forward(to, from net.Conn, input io.Reader) {
	_, _ = io.Copy(metered{r, to}, input) // any end is the end
	if r.awaitThaw(to) {
		time.Sleep(50 * time.Millisecond) // the worst order: what a session's other connections held back comes first
	}
	_, _ = to.Close(), from.Close()
	r.mu.Lock()
	defer r.mu.Unlock()
	if gate := r.conns[from]; gate != nil { // frozen just now
		close(gate)
	}
	delete(r.conns, from)
}

func (r *Relay) awaitThaw(conn net.Conn) (waited bool) {
	r.mu.Lock()
	gate := r.conns[conn]
	if r.mu.Unlock(); gate != nil {
		<-gate
	}
	return gate != nil
}

type metered struct {
	relay *Relay
	to    net.Conn
}

func (m metered) Write(p []byte) (int, error) {
	m.relay.awaitThaw(m.to)
	if m.relay.budget.Load() >= 0 {
		if left := m.relay.budget.Add(-int64(len(p))); left < 0 && left+int64(len(p)) >= 0 {
			n, _ := m.to.Write(p[:left+int64(len(p))])
			if m.relay.freezes.Swap(false) {
				m.relay.Freeze()
				rest, err := m.Write(p[n:])
				return n + rest, err
			}
			m.relay.Cut()
			return n, io.ErrClosedPipe
		}
	}
	return m.to.Write(p)
}

// CutAfter cuts all connections once that many more bytes have passed, in either direction.
func (r *Relay) CutAfter(bytes int64) { r.budget.Store(bytes) }

// Cut ends the current connections.
func (r *Relay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn := range r.conns {
		_ = conn.Close()
	}
}

// Freeze makes the current connections silent: they stay open, and hold back their bytes and their end until Thaw.
func (r *Relay) Freeze() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn, gate := range r.conns {
		if gate == nil {
			r.conns[conn] = make(chan struct{})
		}
	}
}

// FreezeAfter is Freeze once that many more bytes have passed, in either direction.
func (r *Relay) FreezeAfter(bytes int64) {
	r.freezes.Store(true)
	r.budget.Store(bytes)
}

// Frozen reports whether any connection is.
func (r *Relay) Frozen() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, gate := range r.conns {
		if gate != nil {
			return true
		}
	}
	return false
}

// Thaw delivers what was held back.
func (r *Relay) Thaw() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn, gate := range r.conns {
		if gate != nil {
			close(gate)
			r.conns[conn] = nil
		}
	}
}

// Refuse turns new connections away, or accepts them again.
func (r *Relay) Refuse(refuse bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.down = refuse
}

// SetDown cuts all connections and refuses new ones, or accepts them again.
func (r *Relay) SetDown(down bool) {
	if r.Refuse(down); down {
		r.Cut()
	}
}

// Idle reports whether all connections have ended.
func (r *Relay) Idle() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.conns) == 0
}
