package millrace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
)

const listTimeout = 30 * time.Second

// Client opens devices that share one set of event loops, which run while any of them is open. The zero
// value is ready for use. Do not change or copy it after its first use.
type Client struct {
	// Logger gets news of lost and restored paths. The default drops it.
	Logger *slog.Logger
	Engine Engine

	mu      sync.Mutex
	running *engine.Engine
	users   int
}

// Offer is one volume that a server lists.
type Offer = initiator.Offer

var defaultClient Client

// Open connects to a volume. The context bounds only the connecting.
func Open(ctx context.Context, url string) (*Device, error) { return defaultClient.Open(ctx, url) }

// List asks the server in a URL what it offers this host.
func List(ctx context.Context, url string) ([]Offer, error) { return defaultClient.List(ctx, url) }

func (c *Client) acquire() (e *engine.Engine, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users == 0 {
		if c.running, err = c.Engine.start(c.Logger); err != nil {
			return nil, err
		}
	}
	c.users++
	return c.running, nil
}

func (c *Client) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users--; c.users == 0 {
		_ = c.running.Close(context.Background()) // fails only when its context ends
	}
}

// Open connects to a volume. The context bounds only the connecting.
func (c *Client) Open(ctx context.Context, url string) (*Device, error) {
	l, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if l.target.Name == "" {
		return nil, fmt.Errorf("%s names no volume: add /NAME, which millrace info lists", l.display)
	}
	session, err := c.connect(ctx, l)
	if err != nil {
		return nil, fmt.Errorf("cannot open %s: %w", l.display, advise(err))
	}
	return &Device{openVolume: &openVolume{client: c, location: l, session: session, patching: make(chan struct{}, 1)}}, nil
}

// connect holds the client's engine if it succeeds.
func (c *Client) connect(ctx context.Context, l *location) (session *initiator.Session, err error) {
	for _, path := range l.paths {
		route, err := l.route(ctx, path)
		if err != nil {
			return nil, err
		}
		l.options.Routes = append(l.options.Routes, route)
	}
	if l.target.Engine, err = c.acquire(); err != nil {
		return nil, err
	}
	driver, err := l.protocol.NewDriver(l.target)
	if err == nil {
		session, err = initiator.Open(ctx, l.target.Engine, driver, l.options)
	}
	if err != nil {
		c.release()
	}
	return session, err
}

// List asks the server in a URL what it offers this host.
func (c *Client) List(ctx context.Context, url string) ([]Offer, error) {
	l, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if l.protocol.List == nil {
		return nil, fmt.Errorf("%s has no discovery: name a volume, as in %[1]s://HOST/NAME", l.target.Scheme)
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	route, err := l.route(ctx, l.paths[0])
	if err != nil {
		return nil, err
	}
	if l.target.Engine, err = c.acquire(); err != nil {
		return nil, err
	}
	defer c.release()
	offers, err := l.protocol.List(ctx, l.target, l.target.Engine.Vectors()[0], route)
	if err != nil {
		return nil, fmt.Errorf("cannot list %s: %w", l.display, advise(err))
	}
	return offers, nil
}

// advise adds the likely remedy to a failure to connect.
func advise(err error) error {
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return fmt.Errorf("%w: check that the server runs, and listens on this address and port", unix.ECONNREFUSED)
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE), errors.Is(err, io.EOF):
		return fmt.Errorf("the server hung up (%w): check its --allow rules and its log", err)
	}
	return err
}
