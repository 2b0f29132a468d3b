package main

import (
	"context"
	"fmt"
	"time"

	"github.com/millrace-storage/millrace"
)

// Every scheme does the same work as NVMe/TCP, so that a slow path in one stands out.
func init() {
	for scheme, t := range map[string]target{
		"nvme-rdma": ourNVMeRDMA, "rnbd": ourRNBD, "srp": ourSRP, "iser": ourISER, "iscsi": ourISCSI,
		"nfs": {ourNFS, "nfs://%s/disk/disk.img"}, "nfs-rdma": {ourNFS, "nfs+rdma://%s/disk/disk.img"},
	} {
		for _, job := range []struct {
			name, title, unit string
			measure           func(target) contender
		}{
			{"readat", "ReadAt of 4 KiB", "MiB/s", func(t target) contender { return readers(t, 1, 4096) }},
			{"write", "writes of 120 KiB, depth 8", perSecond, func(t target) contender { return t.under(work{pattern: "write", size: 120 << 10, depth: 8}) }},
			{"cp", "millrace cp of 100 MiB", milliseconds, func(t target) contender { return copyTo(t, 100<<20+512) }},
			{"discard", "open, discard 64 MiB and close", milliseconds, discarder},
		} {
			register(comparison{name: fmt.Sprint("parity-", job.name, "/", scheme), title: job.title, unit: job.unit, lower: job.unit == milliseconds,
				ours: job.measure(t), peers: []contender{job.measure(ourNVMeTCP).called("our NVMe/TCP")}})
		}
	}
}

func discarder(t target) contender {
	return contender{t.name, func() (figures, error) {
		return t.use(func() (figures, error) {
			const rounds, size = 5, 64 << 20
			defer delete(filled, t.url())
			start := time.Now()
			for range rounds {
				device, err := millrace.Open(context.Background(), t.url())
				if err != nil {
					return nil, err
				}
				if device.Info().MaxDiscard > 0 { // NFS version 3 has none
					err = device.Discard(context.Background(), 0, size)
				}
				if _ = device.Close(); err != nil {
					return nil, err
				}
			}
			return figures{milliseconds: time.Since(start).Seconds() * 1e3 / rounds}, nil
		})
	}}
}
