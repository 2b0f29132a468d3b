package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace"
)

const milliseconds = "ms"

func init() { registerInterfaces("nvme-rdma", ourNVMeRDMA) }

// registerInterfaces times what users call, against the same work on a queue or on local files.
func registerInterfaces(subject string, t target) {
	for _, c := range []struct {
		name                  string
		callers, size, queued int
	}{{"readat-1", 1, 4096, 1}, {"readat-64", 64, 4096, 64}, {"readat-large", 1, 3<<20 + 1000, 3}} {
		w := work{pattern: "randread", size: min(c.size, 1<<20), depth: c.queued, connections: 1}
		register(comparison{name: subject + "/" + c.name, title: fmt.Sprintf("ReadAt of %d bytes, %d at once", c.size, c.callers), unit: "MiB/s",
			ours: readers(t, c.callers, c.size), peers: []contender{throughput(t.under(w), w.size).called("a Queue")}})
	}
	for name, size := range map[string]int{"small": 70_001, "large": 200<<20 + 512} {
		register(comparison{name: subject + "/cp-" + name, title: fmt.Sprintf("millrace cp of %d bytes to a volume", size), unit: milliseconds, lower: true,
			ours:  copyTo(t, size),
			peers: []contender{copier(t.server, size, func(source string) []string { return []string{"cp", source, source + ".copy"} }).called("cp within tmpfs")}})
	}
}

func throughput(c contender, size int) contender {
	return contender{c.name, func() (figures, error) {
		f, err := c.measure()
		return figures{"MiB/s": f[perSecond] * float64(size) / (1 << 20)}, err
	}}
}

func readers(t target, callers, size int) contender {
	return throughput(contender{t.name, func() (figures, error) {
		return t.use(func() (figures, error) {
			if err := fill(t.url()); err != nil {
				return nil, err
			}
			device, err := millrace.Open(context.Background(), t.url())
			if err != nil {
				return nil, err
			}
			defer device.Close()
			var calls atomic.Int64
			var group sync.WaitGroup
			failures, start := make([]error, callers), time.Now()
			for i := range callers {
				group.Go(func() {
					for data := make([]byte, size); time.Since(start) < *duration && failures[i] == nil; calls.Add(1) {
						_, failures[i] = device.ReadAt(data, rand.Int64N((device.Size()-int64(size))/4096)*4096)
					}
				})
			}
			group.Wait()
			return figures{perSecond: float64(calls.Load()) / time.Since(start).Seconds()}, errors.Join(failures...)
		})
	}}, size)
}

func copyTo(t target, size int) contender {
	return copier(t.server, size, func(source string) []string { return []string{"millrace", "cp", "--force", source, t.url()} })
}

func copier(s *server, size int, command func(source string) []string) contender {
	return contender{s.name, func() (figures, error) {
		return s.use(func() (figures, error) {
			source := filepath.Join(scratch(), "source")
			defer os.Remove(source)
			defer os.Remove(source + ".copy")
			if err := os.WriteFile(source, noise(size), 0o600); err != nil {
				return nil, err
			}
			start := time.Now()
			_, err := execute(command(source)...)
			return figures{milliseconds: time.Since(start).Seconds() * 1e3}, err
		})
	}}
}
