package millrace

import "github.com/millrace-storage/millrace/internal/engine"

// VectorStats is one event loop's counters (wake-ups, polls, completions) and what it holds (connections,
// completion queue entries, receive and data buffers).
type VectorStats = engine.Stats

// Vectors returns the figures of each of the server's event loops.
func (s *Server) Vectors() []VectorStats { return snapshot(s.engine) }

// Vectors returns the figures of each of the client's shared event loops, or nil while no device is open.
func (c *Client) Vectors() []VectorStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users == 0 {
		return nil
	}
	return snapshot(c.running)
}

func snapshot(e *engine.Engine) (stats []VectorStats) {
	for _, v := range e.Vectors() {
		stats = append(stats, v.Snapshot())
	}
	return stats
}
