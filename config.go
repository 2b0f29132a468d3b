package millrace

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/loglimit"
)

// Config describes a server. The zero value serves nothing, to root and this user, on 127.0.0.1.
type Config struct {
	Volumes []Volume
	// Listen holds IP addresses, wildcards (0.0.0.0, ::, or * for both) and interface names.
	Listen []string
	// Allow holds addresses, CIDRs, host NQNs, initiator IQNs, or "any". A peer must match an address rule
	// and, if there are name rules, one of those too. Listening beyond loopback needs an address rule.
	Allow []string
	// Protocols limits what is served. With none named, a protocol whose port is taken is skipped with a warning.
	Protocols []string
	// Ports replaces default ports, by protocol name or URL scheme. Port 0 picks a free one.
	Ports map[string]int
	// Fabric is "auto" (the default), "hardware" or "software".
	Fabric string
	// Name is part of every NQN, IQN and identifier. The default is chosen once, and kept in StateDir.
	Name string
	// StateDir defaults to $STATE_DIRECTORY, or else to millrace in the XDG state folder.
	StateDir string
	// Patient lets the server start although some storage or address is missing. It serves the rest, lists
	// the gaps in Status, and tries them again every second.
	Patient bool
	// Logger gets warnings and errors, at a rate that no peer can raise. The default drops them.
	Logger *slog.Logger
	Engine Engine
}

// Engine tunes the event loops of a server or a client. The zero value suits a program that has other work.
type Engine struct {
	// Vectors is the number of event loops. The default is one per core.
	Vectors int
	// Spin lets a loop poll through short gaps in its work instead of sleeping. It trades CPU for latency.
	Spin bool
	// Pin ties each loop to a core.
	Pin bool
	// MaxConnections defaults to 16384.
	MaxConnections int
	// BufferLimit bounds each loop's data buffers, in bytes. Commands wait at the limit. The default is 1 GiB.
	BufferLimit int
	// PollBatch is the most completions that one poll takes. The default is 16.
	PollBatch int
	// PrivateCQs and PrivateReceives give each connection its own completion queue or receive queue, in
	// place of its vector's shared ones.
	PrivateCQs, PrivateReceives bool
}

// ConfigError says which setting of a Config is at fault. Its text is that of Err.
type ConfigError struct {
	// Key is the setting's path in the configuration file, with indices from 0, as in volume.2.allow.0.
	Key string
	Err error
}

func (e *ConfigError) Error() string { return e.Err.Error() }
func (e *ConfigError) Unwrap() error { return e.Err }

// blame puts a path in front of err's key. It returns nil for nil.
func blame(err error, path ...any) error {
	if err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*ConfigError](err); ok {
		path, err = append(path, inner.Key), inner.Err
	}
	return &ConfigError{Key: strings.Join(strings.Fields(fmt.Sprintln(path...)), "."), Err: err}
}

// parseRules blames the rule at fault.
func parseRules(allow []string) (access.Rules, error) {
	for i, rule := range allow {
		if _, err := access.Parse([]string{rule}); err != nil {
			return access.Rules{}, blame(err, "allow", i)
		}
	}
	return access.Parse(allow)
}

// clone shares no slice or map with the caller, who may edit its Config for the next Reload.
func (c Config) clone() Config {
	c.Listen, c.Allow, c.Protocols = slices.Clone(c.Listen), slices.Clone(c.Allow), slices.Clone(c.Protocols)
	c.Ports, c.Volumes = maps.Clone(c.Ports), slices.Clone(c.Volumes)
	for i, v := range c.Volumes {
		c.Volumes[i].Allow, c.Volumes[i].Disks = slices.Clone(v.Allow), slices.Clone(v.Disks)
	}
	return c
}

// checkFixed refuses a change to a setting that a server takes only when it starts.
func (c *Config) checkFixed(next *Config) error {
	for _, setting := range []struct {
		key  string
		same bool
	}{
		{"name", c.Name == next.Name},
		{"state_dir", c.StateDir == next.StateDir},
		{"fabric", cmp.Or(c.Fabric, "auto") == cmp.Or(next.Fabric, "auto")},
		{"protocols", slices.Equal(slices.Sorted(slices.Values(c.Protocols)), slices.Sorted(slices.Values(next.Protocols)))},
		{"ports", maps.Equal(c.Ports, next.Ports)},
		{"engine", c.Engine == next.Engine},
	} {
		if !setting.same {
			return blame(fmt.Errorf("a change to %s needs a restart", setting.key), setting.key)
		}
	}
	return nil
}

// check tries each number alone, to say which one is at fault.
func (e Engine) check() error {
	return cmp.Or(
		blame(engine.Config{Vectors: e.Vectors}.Check(), "engine", "vectors"),
		blame(engine.Config{PollBatch: e.PollBatch}.Check(), "engine", "poll_batch"),
	)
}

func (e Engine) start(log *slog.Logger) (*engine.Engine, error) {
	return engine.New(engine.Config{
		Vectors: e.Vectors, Spin: e.Spin, Pin: e.Pin, MaxConnections: e.MaxConnections, BufferLimit: e.BufferLimit,
		PollBatch: e.PollBatch, PrivateCQs: e.PrivateCQs, PrivateReceives: e.PrivateReceives, Log: loglimit.New(log),
	})
}
