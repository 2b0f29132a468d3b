// Package loglimit keeps peers from flooding a log.
package loglimit

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// Each message has an allowance of its own, so that a flood of one hides no other.
const (
	Burst    = 20
	Interval = time.Second
	// MaxValue is the length at which a text or an error is cut.
	MaxValue = 1024

	maxMessages = 256 // any beyond these share one allowance
)

type handler struct {
	slog.Handler
	*allowances
}

type allowances struct {
	mu        sync.Mutex
	byMessage map[string]*allowance
}

type allowance struct {
	limiter    *rate.Limiter
	suppressed int
}

// New returns a logger that passes on Burst records with one message, and then one per Interval, which
// says how many were suppressed before it. A nil logger gives one that drops everything.
func New(log *slog.Logger) *slog.Logger {
	if log == nil {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(handler{log.Handler(), &allowances{byMessage: map[string]*allowance{}}})
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), h.allowances}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.allowances}
}

func (h handler) Handle(ctx context.Context, record slog.Record) error {
	suppressed, allowed := h.take(record.Message, record.Time)
	if !allowed {
		return nil
	}
	clipped := slog.NewRecord(record.Time, record.Level, record.Message, record.PC)
	for attr := range record.Attrs {
		clipped.AddAttrs(clip(attr))
	}
	if suppressed > 0 {
		clipped.AddAttrs(slog.Int("suppressed", suppressed))
	}
	return h.Handler.Handle(ctx, clipped)
}

func (all *allowances) take(message string, now time.Time) (suppressed int, allowed bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byMessage[message] == nil && len(all.byMessage) >= maxMessages {
		message = ""
	}
	a := all.byMessage[message]
	if a == nil {
		a = &allowance{limiter: rate.NewLimiter(rate.Every(Interval), Burst)}
		all.byMessage[message] = a
	}
	if !a.limiter.AllowN(now, 1) {
		a.suppressed++
		return 0, false
	}
	suppressed, a.suppressed = a.suppressed, 0
	return suppressed, true
}

func clip(attr slog.Attr) slog.Attr {
	if _, isError := attr.Value.Any().(error); isError || attr.Value.Kind() == slog.KindString {
		if text := attr.Value.String(); len(text) > MaxValue {
			return slog.String(attr.Key, strings.ToValidUTF8(text[:MaxValue], "")+"…")
		}
	}
	return attr
}
