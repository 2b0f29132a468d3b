package millrace

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/state"
	"github.com/millrace-storage/millrace/internal/target"
)

// Server is a running server. Its methods are safe for concurrent use.
type Server struct {
	log     *slog.Logger
	engine  *engine.Engine
	catalog *target.Catalog
	rules   access.Rules

	mu      sync.Mutex
	network *network
	volumes map[string]*served // by folded name
	closed  bool
}

// served is a published volume.
type served struct {
	export *target.Export
	disk   *target.Disk // nil for a folder
	owned  storage      // nil for a folder or a caller's back end
}

var errServerClosed = errors.New("the server is closed")

// Serve starts a server, and returns once it listens. It runs until Close, whatever becomes of ctx.
func Serve(ctx context.Context, config Config) (*Server, error) {
	s := &Server{log: cmp.Or(config.Logger, slog.New(slog.DiscardHandler)), volumes: map[string]*served{}}
	var err error
	if s.rules, err = access.Parse(config.Allow); err != nil {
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
		return nil, err
	}
	s.catalog = target.NewCatalog(name, dir)
	s.catalog.SetRules(s.rules)
	if s.engine, err = config.Engine.start(s.log); err != nil {
		return nil, err
	}
	// All volumes exist before any port opens, so that a reconnecting host never finds its own missing.
	if err := s.add(ctx, config.Volumes...); err != nil {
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

// Add serves another volume.
func (s *Server) Add(ctx context.Context, v Volume) error { return s.add(ctx, v) }

// add serves all of the volumes, or none.
func (s *Server) add(ctx context.Context, volumes ...Volume) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errServerClosed
	}
	var added []*served
	for _, v := range volumes {
		var entry *served
		if entry, err = s.open(&v); err != nil {
			break
		}
		s.volumes[foldName(entry.export.Name)] = entry
		added = append(added, entry)
		if err = s.network.prepare(entry.export); err != nil {
			break
		}
		s.catalog.Publish(entry.export)
	}
	if err == nil {
		err = s.network.listen()
	}
	if err != nil {
		for _, entry := range added {
			err = errors.Join(err, s.withdraw(ctx, entry))
		}
	}
	return err
}

// foldName makes names that differ only in case collide, as they do in iSCSI.
func foldName(name string) string { return strings.ToLower(name) }

func (s *Server) open(v *Volume) (*served, error) {
	name, err := v.name()
	if err != nil {
		return nil, err
	}
	if s.volumes[foldName(name)] != nil {
		return nil, fmt.Errorf("two volumes are named %s: rename one, as in NAME=SOURCE", name)
	}
	entry := &served{export: &target.Export{Name: name, Rules: s.rules, Folder: v.folder(), ReadOnly: v.ReadOnly, NoRootSquash: v.NoRootSquash, Secrets: target.Secrets(v.Secrets)}}
	if len(v.Allow) > 0 {
		if entry.export.Rules, err = access.Parse(v.Allow); err != nil {
			return nil, err
		}
	}
	if entry.export.Folder != "" {
		return entry, nil
	}
	backend := v.Backend
	if backend == nil {
		if entry.owned, err = v.open(); err != nil {
			return nil, err
		}
		backend = entry.owned
	}
	if entry.disk, err = s.catalog.NewDisk(name, backend, target.DiskOptions{BlockSize: v.BlockSize, ReadOnly: v.ReadOnly}); err != nil {
		if entry.owned != nil {
			_ = entry.owned.Close() // nothing was written
		}
		return nil, err
	}
	entry.export.Disks = []*target.Disk{entry.disk}
	return entry, nil
}

func (s *Server) find(name string) (*served, error) {
	if entry := s.volumes[foldName(name)]; entry != nil {
		return entry, nil
	}
	return nil, fmt.Errorf("%w: %q", ErrNotFound, name)
}

// Resize grows a volume, and tells its hosts. A file, device or back end that cannot be grown from here
// must already have the size; 0 adopts whatever size it has now. Shrinking is refused.
func (s *Server) Resize(name string, size int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry, err := s.find(name)
	if err != nil {
		return err
	}
	if entry.disk == nil {
		return fmt.Errorf("%s is a folder, and has no size", name)
	}
	return entry.disk.Resize(size)
}

// Remove disconnects a volume's hosts, waits for its I/O, and flushes it.
func (s *Server) Remove(ctx context.Context, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry, err := s.find(name)
	if err != nil {
		return err
	}
	return s.withdraw(ctx, entry)
}

func (s *Server) withdraw(ctx context.Context, entry *served) error {
	name := entry.export.Name
	delete(s.volumes, foldName(name))
	s.catalog.Withdraw(name)
	s.network.release(name)
	if entry.disk == nil {
		return nil
	}
	idle, err := entry.disk.Close(ctx)
	if idle && entry.owned != nil {
		err = errors.Join(err, entry.owned.Close())
	}
	return err
}

// Close disconnects all hosts, waits for the I/O under way, and flushes every volume. If ctx ends first it
// returns an error, and a back end that hangs stays open.
func (s *Server) Close(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	// Connections end first, so that hosts see a lost path, which they retry, and not a lost volume.
	s.engine.Disconnect()
	var err error
	for _, entry := range s.volumes {
		err = errors.Join(err, s.withdraw(ctx, entry))
	}
	return errors.Join(err, s.engine.Close(ctx), s.network.close())
}
