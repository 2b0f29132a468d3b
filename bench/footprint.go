package main

import (
	"context"
	"strconv"
	"time"

	"github.com/millrace-storage/millrace"
)

const (
	coreShare = "% of a core"
	mebibytes = "MiB"
	ownMiB    = "MiB of it not program files"
)

func init() {
	// Nothing is written to these volumes, so ours takes no memory. SPDK's is subtracted.
	ours, theirs := target{ourServer("nvme", inMemory), ourNVMeRDMA.format}, spdkNVMe(spdkMalloc)[0]
	register(
		comparison{name: "footprint/steady-cpu", title: "server CPU at 10,000 reads a second", unit: coreShare, lower: true, goal: 4,
			ours: steadyCPU(ourNVMeTCP), peers: []contender{steadyCPU(spdkInMemory[0])}},
		comparison{name: "footprint/idle", title: "besides the volume, with 64 idle connections (ours on RDMA)", unit: mebibytes, also: []string{ownMiB, coreShare}, lower: true, goal: 10,
			ours: idle(ours, 64, 0), peers: []contender{idle(theirs, 64, volumeSize)}},
	)
}

func (s *server) shareOfCore(during func()) float64 {
	start, before := time.Now(), s.cpu()
	during()
	return 100 * float64(s.cpu()-before) / float64(time.Since(start))
}

func steadyCPU(t target) contender {
	return contender{t.name, func() (figures, error) {
		return t.use(func() (f figures, err error) {
			if err := fill(t.url()); err != nil {
				return nil, err
			}
			w := singleReads
			w.rate = 10_000
			share := t.shareOfCore(func() { _, err = w.drive(t.url()) })
			return figures{coreShare: share}, err
		})
	}}
}

// idle measures a fresh server with that many connections, each of which has done one read.
func idle(t target, connections int, volumeBytes float64) contender {
	return contender{t.name, func() (figures, error) {
		return t.useFresh(func() (figures, error) {
			device, err := openAndTouch(t.url(), connections)
			if err != nil {
				return nil, err
			}
			defer device.Close()
			time.Sleep(*duration / 5)
			share := t.shareOfCore(func() { time.Sleep(2 * *duration) })
			return figures{coreShare: share, mebibytes: t.residentKiB()/1024 - volumeBytes/(1<<20),
				ownMiB: (t.memoryKiB("Pss_Anon")+t.memoryKiB("Pss_Shmem"))/1024 - volumeBytes/(1<<20)}, nil
		})
	}}
}

func openAndTouch(url string, connections int) (*millrace.Device, error) {
	device, err := millrace.Open(context.Background(), withOption(url, "nr_io_queues="+strconv.Itoa(connections)))
	for i := 0; i < connections && err == nil; i++ { // calls take the queues in turn
		_, err = device.ReadAt(make([]byte, 4096), 0)
	}
	return device, err
}
