package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/load"
)

// volumeSize is that of every volume under test.
const volumeSize = 256 << 20

// work is a load from our client, which is the code of millrace bench.
type work struct {
	pattern     string
	size, depth int
	connections int // event-driven ones; 0 for one poll queue
	rate        int // requests a second, or 0
}

// The usual loads.
var (
	deepReads   = work{pattern: "randread", size: 4096, depth: 128}
	deepWrites  = work{pattern: "randwrite", size: 4096, depth: 128}
	largeReads  = work{pattern: "randread", size: 128 << 10, depth: 8}
	singleReads = work{pattern: "randread", size: 4096, depth: 1}
	// sleepingReads is singleReads on a queue that sleeps.
	sleepingReads = work{pattern: "randread", size: 4096, depth: 1, connections: 1}
)

// target is a volume on a server.
type target struct {
	*server
	// format makes the URL from the server's host and port, as in "nvme+tcp://%s/disk".
	format string
}

func (t target) url() string { return fmt.Sprintf(t.format, t.hostPort()) }

// filled holds the URLs whose volumes have been written once: reading untouched memory would flatter a server.
var filled = map[string]bool{}

// under returns the contender that puts the target under a load.
func (t target) under(w work) contender {
	return contender{t.name, func() (figures, error) {
		return t.use(func() (figures, error) {
			if err := fill(t.url()); err != nil {
				return nil, err
			}
			return w.drive(t.url())
		})
	}}
}

func withOption(url, option string) string {
	if strings.Contains(url, "?") {
		return url + "&" + option
	}
	return url + "?" + option
}

func noise(size int) []byte {
	pattern := make([]byte, 1<<16+1)
	_, _ = rand.Read(pattern) // never fails
	return bytes.Repeat(pattern, size/len(pattern)+1)[:size]
}

func fill(url string) error {
	if filled[url] {
		return nil
	}
	device, err := millrace.Open(context.Background(), url)
	if err != nil {
		return err
	}
	defer device.Close()
	data := noise(4 << 20)
	for offset := int64(0); offset < device.Size() && !device.Info().ReadOnly; offset += int64(len(data)) {
		if _, err := device.WriteAt(data[:min(int64(len(data)), device.Size()-offset)], offset); err != nil {
			return err
		}
	}
	filled[url] = true
	return nil
}

// filledFile writes a file of volumeSize in dir, and returns its path.
func filledFile(dir string) (string, error) {
	path := filepath.Join(dir, "disk.img")
	return path, os.WriteFile(path, noise(volumeSize), 0o600)
}

func (w work) drive(url string) (figures, error) {
	option := "nr_poll_queues=1"
	if w.connections > 0 {
		option = "nr_io_queues=" + strconv.Itoa(w.connections)
	}
	device, err := millrace.Open(context.Background(), withOption(url, option))
	if err != nil {
		return nil, err
	}
	defer device.Close()
	open := device.Queue
	if w.connections == 0 {
		open = device.PollQueue
	}
	queues := make([]*millrace.Queue, max(w.connections, 1))
	for i := range queues {
		if queues[i], err = open(i); err != nil {
			return nil, err
		}
	}
	return w.run(device.Info(), queues)
}

// requestCount is the figure that lets others be given per request.
const requestCount = "requests"

func (w work) run(info millrace.Info, queues []*millrace.Queue) (figures, error) {
	var result load.Result
	var warm int64
	for _, length := range []time.Duration{*duration / 5, *duration} { // the first warms up
		var err error
		warm = result.Requests
		job := load.Job{Pattern: w.pattern, BlockSize: w.size, Depth: w.depth, Rate: w.rate, Time: length}
		if result, err = load.Run(context.Background(), info, queues, job); err != nil {
			return nil, err
		}
		if result.Errors > 0 {
			return nil, result.FirstError
		}
	}
	return figures{perSecond: result.IOPS, median: result.P50, tail: result.P99, requestCount: float64(warm + result.Requests)}, nil
}
