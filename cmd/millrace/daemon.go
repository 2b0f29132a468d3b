package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/configfile"
	"github.com/millrace-storage/millrace/internal/control"
	"github.com/millrace-storage/millrace/internal/metrics"
	"github.com/millrace-storage/millrace/internal/state"
)

// shutdownTimeout bounds the wait for I/O and flushes at the end.
const shutdownTimeout = 30 * time.Second

// daemon is a server with what surrounds it in the command: its file, signals, control socket and metrics.
type daemon struct {
	path  string
	flags configfile.Flags

	first     *configfile.Settings
	log       *slog.Logger
	server    *millrace.Server
	identity  identity
	reloading sync.Mutex // so that the file that was read last is applied last
}

// identity tells one server from another.
type identity struct {
	PID     int       `json:"pid"`
	Name    string    `json:"name"`
	Config  string    `json:"config,omitempty"`
	Metrics string    `json:"metrics,omitempty"`
	Started time.Time `json:"started"`
}

type report struct {
	Process identity `json:"process"`
	// Uptime comes from the monotonic clock, so that rates can be taken from two reports.
	Uptime time.Duration `json:"uptime_ns"`
	millrace.Status
	Endpoints []millrace.Endpoint `json:"endpoints"`
}

type reloadReport struct {
	Changes []millrace.Change `json:"changes"`
	// Endpoints holds only the new ones.
	Endpoints []millrace.Endpoint `json:"endpoints"`
}

func (d *daemon) load() (*configfile.Settings, error) {
	settings, err := configfile.Load(d.path, d.flags)
	if err != nil {
		return nil, err
	}
	if d.log == nil {
		if d.log = newLogger(); settings.LogFormat == "json" {
			d.log = slog.New(slog.NewJSONHandler(printableJSON{os.Stderr}, nil))
		}
	}
	if settings.Exposed {
		d.log.Warn("every user can read the secrets in the configuration: use chmod o-r", "file", d.path)
	}
	settings.Logger, settings.Engine.Vectors = d.log, cmp.Or(settings.Engine.Vectors, cores)
	return settings, nil
}

func (d *daemon) serve(ctx context.Context, out io.Writer, command string) (err error) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, unix.SIGHUP)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // losing the log's reader must not end the server
	if d.first, err = d.load(); err != nil {
		return err
	}
	if os.Getenv("GOMAXPROCS") == "" { // spinning vectors must leave room for workers and timers
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), min(d.first.Engine.Vectors, runtime.NumCPU())+2))
	}
	if d.server, err = millrace.Serve(ctx, d.first.Config); err != nil {
		return d.first.Explain(err)
	}
	err = d.attend(ctx, out, command, hangups)
	_, _ = systemd.SdNotify(false, systemd.SdNotifyStopping)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	return cmp.Or(d.server.Close(ctx), err)
}

// attend returns when it is time to stop.
func (d *daemon) attend(ctx context.Context, out io.Writer, command string, hangups <-chan os.Signal) error {
	d.identity = identity{PID: os.Getpid(), Name: d.server.Name(), Started: time.Now()}
	if d.path != "" {
		d.identity.Config, _ = filepath.Abs(d.path) // it has been read
	}
	if d.first.Metrics != "" {
		web, err := metrics.Serve(d.first.Metrics, d.server.Status)
		if err != nil {
			return d.first.Explain(&millrace.ConfigError{Key: "metrics", Err: err})
		}
		defer web.Close()
		d.identity.Metrics = "http://" + web.Addr + "/metrics"
	}
	var environment []string
	ctx, stop := context.WithCancel(ctx)
	if socket, err := d.listen(ctx); err != nil {
		d.log.Warn("status, top and reload cannot reach this server", "cause", err)
	} else {
		defer socket.Close()
		environment = append(environment, controlVariable+"="+socket.Path)
	}
	defer stop()
	go func() {
		for {
			select {
			case <-hangups:
				_, _ = d.reload(ctx) // it logs
			case <-ctx.Done():
				return
			}
		}
	}()
	if printEndpoints(out, d.server.Endpoints()); len(d.first.Volumes) == 0 {
		d.log.Info("no volumes yet: add some to the configuration, and reload", "file", d.path)
	}
	_, _ = systemd.SdNotify(false, systemd.SdNotifyReady) // systemd says so itself if it hears nothing
	if command != "" {
		return runWhileServing(ctx, command, environment)
	}
	<-ctx.Done()
	return nil
}

func (d *daemon) listen(ctx context.Context) (*control.Listener, error) {
	own, err := state.Locate(d.first.StateDir)
	if err != nil {
		return nil, err
	}
	socket, err := control.Listen(own, control.Handlers{
		"identify": func() (any, error) { return d.identity, nil },
		"status":   func() (any, error) { return d.report(), nil },
		"reload":   func() (any, error) { return d.reload(ctx) },
	})
	if usual, unknown := state.Locate(""); err == nil && unknown == nil && usual != own {
		socket.Advertise(usual)
	}
	return socket, err
}

func (d *daemon) report() report {
	return report{d.identity, time.Since(d.identity.Started), d.server.Status(), append([]millrace.Endpoint{}, d.server.Endpoints()...)}
}

func (d *daemon) reload(ctx context.Context) (reloadReport, error) {
	d.reloading.Lock()
	defer d.reloading.Unlock()
	known := map[millrace.Endpoint]bool{}
	for _, e := range d.server.Endpoints() {
		known[e] = true
	}
	changes, err := d.apply(ctx)
	if err != nil {
		d.log.Error("reload refused", "cause", err)
		return reloadReport{}, fmt.Errorf("%w (nothing was changed)", err)
	}
	for _, change := range changes {
		d.log.Info("reload", "change", change.Kind, "volume", change.Volume, "detail", change.Detail)
	}
	if len(changes) == 0 {
		d.log.Info("reload", "change", "none")
	}
	added := slices.DeleteFunc(d.server.Endpoints(), func(e millrace.Endpoint) bool { return known[e] })
	return reloadReport{append([]millrace.Change{}, changes...), append([]millrace.Endpoint{}, added...)}, nil
}

func (d *daemon) apply(ctx context.Context) ([]millrace.Change, error) {
	next, err := d.load()
	if err != nil {
		return nil, err
	}
	if err := d.first.CheckFixed(next); err != nil {
		return nil, err
	}
	changes, err := d.server.Reload(ctx, next.Config)
	return changes, next.Explain(err)
}
