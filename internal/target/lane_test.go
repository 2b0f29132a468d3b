package target

import (
	"testing"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// BenchmarkCount is all that the counters of volumes and hosts add to one operation.
func BenchmarkCount(b *testing.B) {
	lane := &Lane{endpoint: &engine.Endpoint{Vector: &engine.Vector{Loop: &reactor.Loop{}}}}
	op := &Op{Kind: Read, Length: 4096}
	for b.Loop() {
		op.started = lane.endpoint.Vector.Now()
		lane.count(op, nil)
	}
}
