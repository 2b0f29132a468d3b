package millrace

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/state"
	"github.com/millrace-storage/millrace/internal/target"
)

// Server is a running server. Its methods are safe for concurrent use. A back end that hangs holds up only
// the calls that concern it.
type Server struct {
	log     *slog.Logger
	engine  *engine.Engine
	catalog *target.Catalog
	view    atomic.Pointer[view]
	closing chan struct{}
	closed  atomic.Bool

	// turn is a lock on what follows, for which one can stop waiting. Its holder never waits for a back end
	// without a bound.
	turn         chan struct{}
	config       Config
	network      *network
	volumes      map[string]*served  // by folded name
	awaited      map[string]*opening // by folded name: the latest try at each volume whose storage is missing
	retiring     []*retirement       // withdrawn, and perhaps not yet closed
	retryRunning bool
}

var errServerClosed = errors.New("the server is closed")

// Serve starts a server, and returns once it listens. It runs until Close, whatever becomes of ctx.
func Serve(ctx context.Context, config Config) (*Server, error) {
	config = config.clone()
	s := &Server{config: config, closing: make(chan struct{}), turn: make(chan struct{}, 1)}
	s.view.Store(&view{})
	err := config.Engine.check()
	if err != nil {
		return nil, err
	}
	if s.network, err = newNetwork(&config, s); err != nil {
		return nil, err
	}
	dir, err := state.Locate(config.StateDir)
	if err != nil {
		return nil, err
	}
	name, err := serverName(config.Name, dir)
	if err != nil {
		return nil, blame(err, "name")
	}
	s.catalog = target.NewCatalog(name, dir)
	if s.engine, err = config.Engine.start(config.Logger); err != nil {
		return nil, blame(err, "engine")
	}
	s.log = s.engine.Log
	if _, err := s.change(ctx, starting, nil); err != nil {
		return nil, errors.Join(err, s.Close(context.WithoutCancel(ctx)))
	}
	return s, nil
}

// serverName returns the chosen name, or the one that was made up at the first start.
func serverName(chosen string, dir state.Dir) (string, error) {
	if chosen != "" {
		return chosen, checkName("server", chosen)
	}
	host, _ := os.Hostname() // the suffix alone will do
	host, _, _ = strings.Cut(tidyName(host), ".")
	fresh := strings.ToLower(cmp.Or(host[:min(len(host), 32)], "server") + "-" + rand.Text()[:6])
	kept, err := dir.Keep("name", []byte(fresh+"\n"))
	if err != nil {
		return "", err
	}
	name := strings.TrimSpace(string(kept))
	if err := checkName("server", name); err != nil {
		return "", fmt.Errorf("%s: %w", dir.Path("name"), err)
	}
	return name, nil
}

// Name returns the server's name.
func (s *Server) Name() string { return s.catalog.Server }

func (s *Server) lock(ctx context.Context) error {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.closed.Load() {
		s.unlock()
		return errServerClosed
	}
	return nil
}

func (s *Server) unlock() { <-s.turn }

// Reload makes the server match config, while I/O goes on: it adds and removes volumes, disks and
// addresses, changes access rules and secrets, and adopts the size of whatever has grown. Hosts that lose
// their access are gone when it returns. If any part is refused, nothing changes. The Logger stays.
func (s *Server) Reload(ctx context.Context, config Config) ([]Change, error) {
	done, err := s.change(ctx, reloading, func(c *Config) error {
		*c = config
		return s.config.checkFixed(c)
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for _, r := range done.retired {
		if err := r.wait(ctx); err != nil {
			done.note(r.name, Trouble, err.Error())
		}
	}
	return done.changes, nil
}

// Add serves another volume. It does nothing if that very volume is served already.
func (s *Server) Add(ctx context.Context, v Volume) error {
	_, err := s.change(ctx, editing, func(c *Config) error {
		if !slices.ContainsFunc(c.Volumes, v.equal) {
			c.Volumes = append(c.Volumes, v)
		}
		return nil
	})
	return err
}

// Remove disconnects a volume's hosts, waits for its I/O, and flushes it. A volume that is not served is no
// error. If ctx ends first, the rest happens in the background, and another Remove waits for it again.
func (s *Server) Remove(ctx context.Context, name string) error {
	var earlier []*retirement
	done, err := s.change(ctx, editing, func(c *Config) error {
		c.Volumes = slices.DeleteFunc(c.Volumes, func(v Volume) bool {
			own, _ := v.name() // checked when it was added
			return foldName(own) == foldName(name)
		})
		earlier = slices.DeleteFunc(slices.Clone(s.retiring), func(r *retirement) bool {
			own, _, _ := strings.Cut(r.name, lunSeparator)
			return foldName(own) != foldName(name)
		})
		return nil
	})
	if err != nil {
		return err
	}
	return waitRetired(ctx, append(earlier, done.retired...))
}

// Resize grows a volume, or as NAME:LUN one of its further disks, and tells its hosts. A file, device or
// back end that cannot be grown from here must already have the size; 0 adopts whatever size it has now.
// Shrinking is refused.
func (s *Server) Resize(name string, size int64) error {
	if s.closed.Load() {
		return errServerClosed
	}
	for _, v := range s.view.Load().volumes {
		if v.folder != "" && foldName(v.name) == foldName(name) {
			return fmt.Errorf("%s is a folder, and has no size", name)
		}
		for _, d := range v.disks {
			if foldName(d.Name) == foldName(name) {
				return d.resize(size)
			}
		}
	}
	return fmt.Errorf("%w: %q", ErrNotFound, name)
}

// Close stops admitting hosts, disconnects them, waits for the I/O under way, and flushes every volume. If
// ctx ends first it returns an error, and a back end that hangs stays open until it answers.
func (s *Server) Close(ctx context.Context) error {
	if s.closed.Swap(true) {
		return nil
	}
	close(s.closing)
	// Connections end first, so that hosts see a lost path, which they retry, and not a lost volume.
	s.engine.Disconnect()
	s.turn <- struct{}{} // its holder has seen closing
	defer s.unlock()
	for _, o := range s.awaited {
		o.abandon()
	}
	s.forgetRetired()
	for _, v := range s.volumes {
		s.withdraw(v)
	}
	s.view.Store(&view{})
	return errors.Join(waitRetired(ctx, s.retiring), s.engine.Close(ctx))
}
