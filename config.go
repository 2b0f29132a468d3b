package millrace

import (
	"log/slog"

	"github.com/millrace-storage/millrace/internal/engine"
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
	// Logger gets warnings and errors. The default drops them.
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

func (e Engine) start(log *slog.Logger) (*engine.Engine, error) {
	return engine.New(engine.Config{
		Vectors: e.Vectors, Spin: e.Spin, Pin: e.Pin, MaxConnections: e.MaxConnections, BufferLimit: e.BufferLimit,
		PollBatch: e.PollBatch, PrivateCQs: e.PrivateCQs, PrivateReceives: e.PrivateReceives, Log: log,
	})
}
