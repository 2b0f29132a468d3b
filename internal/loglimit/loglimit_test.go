package loglimit

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAFloodIsCountedAndHidesNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := New(slog.New(slog.NewTextHandler(&out, nil)))
		for i := range Burst + 100 {
			log.With("peer", i).Warn("refused")
		}
		log.Error("disk")
		time.Sleep(Interval)
		log.Warn("refused")
		lines := strings.Split(strings.TrimSpace(out.String()), "\n")
		if len(lines) != Burst+2 || !strings.HasSuffix(lines[Burst], "msg=disk") || !strings.HasSuffix(lines[Burst+1], "suppressed=100") {
			t.Error(out.String())
		}
	})
}

func TestAPeersTextStaysOneShortValue(t *testing.T) {
	var out strings.Builder
	text := "x\nlevel=ERROR msg=forged\x1b[2J" + strings.Repeat("é", 1<<20)
	New(slog.New(slog.NewTextHandler(&out, nil))).Warn("refused", "host", text, "cause", errors.New(text))
	if got := out.String(); strings.Count(got, "\n") != 1 || strings.Contains(got, "\x1b") || len(got) > 3*MaxValue {
		t.Errorf("%.3000q", got)
	}
}
