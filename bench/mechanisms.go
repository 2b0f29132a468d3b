package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"time"

	"github.com/millrace-storage/millrace"
)

const (
	experimentVolumes = 64
	experimentSize    = volumeSize / experimentVolumes

	wakeups     = "wake-ups per I/O"
	polls       = "polls per completion"
	receiveMiB  = "MiB of receive buffers"
	residentMiB = "MiB resident"
	imbalance   = "more connections on the busiest vector"
)

var crowd = flag.Int("crowd", 1000, "connections in the receive queue experiment")

func init() {
	roles["experiment"] = serveExperiment
	usual := experimentServer(millrace.Engine{})
	batch := func(n int) contender {
		return counted(experimentServer(millrace.Engine{PollBatch: n}), 1, deepReads).called(fmt.Sprint("batches of ", n))
	}
	spread := work{pattern: "randread", size: 4096, depth: 2, connections: 1}
	oneVector, twoVectors := experimentServer(millrace.Engine{Vectors: 1}), experimentServer(millrace.Engine{Vectors: 2})
	oneVector.cores, twoVectors.cores = "0,1", "0,1"
	register(
		comparison{name: "mechanism/shared-cq", title: "shared CQs, 64 volumes at depth 2", unit: perSecond, also: []string{wakeups, polls},
			ours:  counted(usual, experimentVolumes, spread),
			peers: []contender{counted(experimentServer(millrace.Engine{PrivateCQs: true}), experimentVolumes, spread).called("private CQs")}},
		comparison{name: "mechanism/vectors", title: "two vectors, 64 volumes, after churn", unit: perSecond, also: []string{imbalance},
			ours: counted(twoVectors, experimentVolumes, spread), peers: []contender{counted(oneVector, experimentVolumes, spread).called("one vector")}},
		comparison{name: "mechanism/srq", title: "an SRQ per vector, idle connections", unit: receiveMiB, also: []string{residentMiB}, lower: true,
			ours:  crowded(experimentServer(millrace.Engine{})),
			peers: []contender{crowded(experimentServer(millrace.Engine{PrivateReceives: true})).called("private queues")}},
		comparison{name: "mechanism/batch-1", title: "batches of 16, depth 128", unit: perSecond, also: []string{polls},
			ours: counted(usual, 1, deepReads), peers: []contender{batch(1)}},
		comparison{name: "mechanism/batch-64", title: "batches of 16, depth 128", unit: perSecond, also: []string{polls},
			ours: counted(usual, 1, deepReads), peers: []contender{batch(64)}},
		comparison{name: "mechanism/poll-queue", title: "a poll queue, depth 1", unit: median, also: []string{tail}, lower: true, goal: 2,
			ours: counted(usual, 1, singleReads), peers: []contender{counted(usual, 1, sleepingReads).called("a queue that sleeps")}},
	)
}

func experimentServer(engine millrace.Engine) *server {
	return &server{name: "Millrace", command: func(port int, dir string) ([]string, error) {
		engine.Spin = true
		text, err := json.Marshal(experiment{engine, dir, *address, port})
		return []string{"bench", "experiment", string(text)}, err
	}}
}

// experiment is what a child needs to serve.
type experiment struct {
	Engine       millrace.Engine
	Dir, Address string
	Port         int
}

// serveExperiment prints its vectors' figures for each line of input.
func serveExperiment(args []string) error {
	var e experiment
	if err := json.Unmarshal([]byte(args[0]), &e); err != nil {
		return err
	}
	if e.Engine.Vectors == 0 {
		e.Engine.Vectors = runtime.NumCPU()
	}
	runtime.GOMAXPROCS(runtime.NumCPU() + 2) // as the command does
	config := millrace.Config{
		Engine: e.Engine, StateDir: e.Dir, Name: "bench", Listen: []string{e.Address}, Allow: []string{e.Address},
		Protocols: []string{"nvme"}, Ports: map[string]int{"nvme": e.Port},
	}
	for i := range experimentVolumes {
		config.Volumes = append(config.Volumes, millrace.Volume{Name: strconv.Itoa(i), Source: fmt.Sprint("mem:", experimentSize)})
	}
	server, err := millrace.Serve(context.Background(), config)
	for input := bufio.NewScanner(os.Stdin); err == nil && input.Scan(); {
		err = json.NewEncoder(os.Stdout).Encode(server.Vectors())
	}
	return err
}

// vectors asks an experiment's server for its figures.
func (s *server) vectors() (stats []millrace.VectorStats, err error) {
	seen := len(s.output())
	if _, err := fmt.Fprintln(s.input); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(startTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if line := s.output()[seen:]; bytes.HasSuffix(line, []byte("\n")) {
			err := json.Unmarshal(line, &stats)
			return stats, err
		}
	}
	return nil, errors.New("the server gave no figures")
}

func (s *server) volumeURL(i int) string {
	return fmt.Sprintf("nvme+rdma://%s/nqn.2027-01.local.millrace:bench:%d", s.hostPort(), i)
}

// counted runs a load on each of several volumes at once, and adds the server's counters.
func counted(s *server, volumes int, w work) contender {
	return contender{s.name, func() (figures, error) {
		return s.use(func() (figures, error) {
			devices, err := openChurned(s, volumes, w)
			for _, device := range devices {
				defer device.Close()
			}
			if err != nil {
				return nil, err
			}
			queues := make([]*millrace.Queue, volumes)
			for i, device := range devices {
				open := device.Queue
				if w.connections == 0 {
					open = device.PollQueue
				}
				if queues[i], err = open(0); err != nil {
					return nil, err
				}
			}
			before, err := s.vectors()
			if err != nil {
				return nil, err
			}
			f, err := w.run(devices[0].Info(), queues)
			if err != nil {
				return nil, err
			}
			after, err := s.vectors()
			addCounters(f, before, after)
			return f, err
		})
	}}
}

// openChurned opens the volumes, and then replaces every third connection.
func openChurned(s *server, volumes int, w work) (devices []*millrace.Device, err error) {
	open := func(i int) (*millrace.Device, error) {
		if err := fill(s.volumeURL(i)); err != nil {
			return nil, err
		}
		return millrace.Open(context.Background(), withOption(s.volumeURL(i), "nr_poll_queues="+strconv.Itoa(1-w.connections)))
	}
	for i := range volumes {
		device, err := open(i)
		if err != nil {
			return devices, err
		}
		devices = append(devices, device)
	}
	for i := 2; i < volumes; i += 3 {
		_ = devices[i].Close() // never fails
	}
	for i := 2; i < volumes; i += 3 {
		device, err := open(i)
		if err != nil {
			return devices, err
		}
		devices[i] = device
	}
	return devices, nil
}

func addCounters(f figures, before, after []millrace.VectorStats) {
	var woken, polled, completions uint64
	most, fewest := 0, 1<<30
	for i, v := range after {
		woken += v.Wakeups - before[i].Wakeups
		polled += v.Polls + v.EmptyPolls - before[i].Polls - before[i].EmptyPolls
		completions += v.Completions - before[i].Completions
		most, fewest = max(most, v.Connections), min(fewest, v.Connections)
	}
	f[wakeups], f[polls], f[imbalance] = float64(woken)/f[requestCount], float64(polled)/float64(completions), float64(most-fewest)
}

func crowded(s *server) contender {
	return contender{s.name, func() (figures, error) {
		return s.useFresh(func() (figures, error) {
			const perDevice = 20 // each must connect within the client's time limit, also under emulation
			for range *crowd / perDevice {
				device, err := openAndTouch(s.volumeURL(0), perDevice)
				if err != nil {
					return nil, err
				}
				defer device.Close()
			}
			stats, err := s.vectors()
			f := figures{residentMiB: s.residentKiB() / 1024}
			for _, v := range stats {
				f[receiveMiB] += float64(v.ReceiveBytes) / (1 << 20)
			}
			return f, err
		})
	}}
}
