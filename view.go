package millrace

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"
)

const retryInterval = time.Second

// view is what the latest change left, for those who must not wait for the next. It never changes.
type view struct {
	volumes  []*served // by name
	gaps     []Gap
	places   []place
	services []service
}

// publishView runs under the server's lock. It logs the gaps that open or close, and has them retried.
func (s *Server) publishView(gaps []Gap) {
	next := &view{gaps: gaps, places: s.network.places}
	next.volumes = slices.SortedFunc(maps.Values(s.volumes), func(a, b *served) int { return cmp.Compare(a.name, b.name) })
	for _, live := range s.network.services {
		next.services = append(next.services, service{Protocol: live.Protocol, target: live.target, listeners: slices.Clone(live.listeners)})
	}
	before := s.view.Swap(next).gaps
	for _, gap := range gaps {
		if !slices.ContainsFunc(before, gap.same) {
			s.log.Warn("missing, and will be retried", "what", gap.Volume+gap.Address, "cause", gap.Cause)
		}
	}
	for _, gap := range before {
		if !slices.ContainsFunc(gaps, gap.same) {
			s.log.Info("no longer missing", "what", gap.Volume+gap.Address)
		}
	}
	if len(gaps) > 0 && !s.retryRunning {
		s.retryRunning = true
		go s.retry()
	}
}

func (g Gap) same(other Gap) bool { return g.Volume == other.Volume && g.Address == other.Address }

// retry runs from the first gap until the server closes.
func (s *Server) retry() {
	for {
		select {
		case <-s.closing:
			return
		case <-time.After(retryInterval):
		}
		if len(s.view.Load().gaps) == 0 {
			continue
		}
		if _, err := s.change(context.Background(), retrying, nil); err != nil && !s.closed.Load() {
			s.log.Warn("retry failed", "cause", err)
		}
	}
}
