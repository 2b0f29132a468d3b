//go:build !race

package millrace_test

import (
	"context"
	"errors"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// Both ends are in this process, so the count covers both.
func TestSteadyIOAllocatesNothing(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		for _, source := range []string{"mem:8M", testbed.SparseFile(t, "", 8<<20)} {
			_, url := serveDisk(t, scheme, millrace.Volume{Source: source})
			device := testbed.Open(t, url)
			queue, err := device.Queue(0)
			testbed.Must(t, err)
			requests, done, block := make([]millrace.Request, 32), make([]*millrace.Request, 32), make([]byte, 4096)
			for i := range requests {
				requests[i] = millrace.Request{Op: millrace.Op(i % 2), Offset: int64(i) << 16, Data: make([]byte, 4096<<(i%3))}
			}
			round := func() {
				for i := range requests {
					queue.Submit(&requests[i])
				}
				for queue.Outstanding() > 0 {
					n, waitErr := queue.Wait(context.Background(), done)
					for _, r := range done[:n] {
						err = errors.Join(err, waitErr, r.Err)
					}
				}
				_, readErr := device.ReadAt(block, 0)
				_, writeErr := device.WriteAt(block, 0)
				err = errors.Join(err, readErr, writeErr)
			}
			testing.AllocsPerRun(100, round) // queues and pools grow to their working size
			if allocations := testing.AllocsPerRun(200, round); allocations != 0 || err != nil {
				t.Errorf("%s: %v allocations in a round of 34 requests, and the error %v", source, allocations, err)
			}
		}
	})
}
