// Package engine runs connections on vectors: event loops that each own their completion queues, shared
// receive queue, sockets and buffers.
//
// Connections are set up off the loop, by calls that block. From then on a connection is used only on its
// vector's loop, where its handler runs to completion and never blocks.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/rdma"
)

// Fabric chooses between the RDMA providers.
type Fabric string

// Auto uses a card where one owns the address, and software otherwise.
const (
	Auto     Fabric = "auto"
	Hardware Fabric = "hardware"
	Software Fabric = "software"
)

// ParseFabric checks a user's choice. Empty means Auto.
func ParseFabric(name string) (Fabric, error) {
	switch f := Fabric(cmp.Or(name, string(Auto))); f {
	case Auto, Hardware, Software:
		return f, nil
	default:
		return "", fmt.Errorf("unknown fabric %q: choose auto, hardware or software", name)
	}
}

// LoadCards returns the provider for RDMA cards. The package that links one in replaces it at start-up.
var LoadCards = func() (rdma.Provider, error) {
	return nil, errors.New("this program was built without RDMA cards: import github.com/millrace-storage/millrace/hardware")
}

// Defaults of Config.
const (
	DefaultPollBatch      = 16
	DefaultBufferLimit    = 1 << 30
	DefaultMaxConnections = 16384
)

// Config configures an engine. The zero value gives the defaults.
type Config struct {
	Vectors        int  // default: one per core
	Spin           bool // poll through short gaps instead of sleeping
	Pin            bool // tie each vector to a core
	MaxConnections int
	BufferLimit    int // bytes per vector
	Log            *slog.Logger

	// These turn a mechanism off or resize it, to measure what it gives.
	PrivateCQs      bool
	PrivateReceives bool
	PollBatch       int
}

// Check refuses numbers that are out of range.
func (c Config) Check() error {
	switch {
	case c.Vectors < 0 || c.Vectors > 1024:
		return fmt.Errorf("cannot run %d vectors: choose 1 to 1024", c.Vectors)
	case c.MaxConnections < 0 || c.BufferLimit < 0:
		return errors.New("the limits on connections and buffers cannot be negative")
	case c.PollBatch < 0 || c.PollBatch > pollBudget:
		return fmt.Errorf("cannot poll %d completions at a time: choose 1 to %d", c.PollBatch, pollBudget)
	}
	return nil
}

// ErrClosed is the cause given to connections when their engine closes.
var ErrClosed = errors.New("shutting down")

// Engine is a set of vectors. Its methods are safe for concurrent use, off the loops.
type Engine struct {
	Log     *slog.Logger
	config  Config
	vectors []*Vector
	shared  *Realm
	setup   context.Context // ends handshakes at Close
	cancel  context.CancelFunc

	loansResume atomic.Int64 // by reactor.Clock; see loanPause

	mu          sync.Mutex
	closing     bool
	connections int
	groups      map[string][]int // connections per vector of each host
	peerRealms  map[netip.Addr]*Realm
	listeners   map[*Listener]struct{}
	busy        sync.WaitGroup // connections and their buffers, listeners and handshakes
	lingering   sync.WaitGroup // sockets that outlast their connections
}

// New starts an engine.
func New(config Config) (*Engine, error) {
	config.Vectors = cmp.Or(config.Vectors, min(runtime.NumCPU(), runtime.GOMAXPROCS(0)))
	config.PollBatch = cmp.Or(config.PollBatch, DefaultPollBatch)
	config.BufferLimit = cmp.Or(config.BufferLimit, DefaultBufferLimit)
	config.MaxConnections = cmp.Or(config.MaxConnections, DefaultMaxConnections)
	if err := config.Check(); err != nil {
		return nil, err
	}
	e := &Engine{
		Log: cmp.Or(config.Log, slog.New(slog.DiscardHandler)), config: config,
		groups: map[string][]int{}, peerRealms: map[netip.Addr]*Realm{}, listeners: map[*Listener]struct{}{},
	}
	e.setup, e.cancel = context.WithCancel(context.Background())
	e.shared = e.NewRealm(0)
	for index := range config.Vectors {
		v, err := e.newVector(index, false)
		if err != nil {
			e.release()
			return nil, err
		}
		e.vectors = append(e.vectors, v)
	}
	return e, nil
}

// Vectors returns the shared vectors.
func (e *Engine) Vectors() []*Vector { return e.vectors }

// hold keeps the engine from finishing its Close until busy.Done is called.
func (e *Engine) hold() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closing {
		e.busy.Add(1)
	}
	return !e.closing
}

// Close ends all listeners and connections, and waits until their buffers are back. If ctx ends first, as
// it does behind a hung back end, the rest happens in the background.
func (e *Engine) Close(ctx context.Context) error {
	e.Disconnect()
	released, parted := make(chan struct{}), make(chan struct{})
	go func() {
		e.busy.Wait()
		e.release()
		close(released)
		e.lingering.Wait() // the process may be about to exit, which would reset them
		close(parted)
	}()
	select {
	case <-parted:
	case <-ctx.Done():
	}
	select {
	case <-released:
		return nil
	default:
		return fmt.Errorf("I/O is still in flight: %w", ctx.Err())
	}
}

// Disconnect ends all listeners and connections, and refuses new ones. It does not wait.
func (e *Engine) Disconnect() {
	e.mu.Lock()
	e.closing = true
	listeners := e.listeners
	e.listeners = nil
	e.mu.Unlock()
	e.cancel()
	for l := range listeners {
		l.Close()
	}
	for _, v := range e.vectors {
		v.Call(v.endConnections)
	}
}

func (e *Engine) release() {
	e.cancel()
	for _, v := range e.vectors {
		v.Stop()
	}
	e.shared.Release()
}
