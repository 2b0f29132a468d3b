package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/millrace-storage/millrace"
)

// parityGoal is how close every scheme must come to NVMe/TCP on the same work and the same kind of storage.
const parityGoal = 0.8

func init() {
	ourFile := target{ourServer("nvme", filledFile), ourNVMeTCP.format}
	for scheme, t := range map[string]target{
		"nvme-rdma": ourNVMeRDMA, "rnbd": ourRNBD, "srp": ourSRP, "iser": ourISER, "iscsi": ourISCSI,
		"nfs": {ourNFS, "nfs://%s/disk/disk.img"}, "nfs-rdma": {ourNFS, "nfs+rdma://%s/disk/disk.img"},
	} {
		reference := ourNVMeTCP
		if t.server == ourNFS {
			reference = ourFile
		}
		under := func(w work) func(target) contender { return func(t target) contender { return t.under(w) } }
		for _, job := range []struct {
			name, title, unit string
			measure           func(target) contender
		}{
			{"readat", "ReadAt of 4 KiB", "MiB/s", func(t target) contender { return readers(t, 1, 4096) }},
			{"mixed", "8 KiB reads and writes, depth 64", perSecond, under(work{pattern: "randrw", size: 8 << 10, depth: 64})},
			{"write", "writes of 120 KiB, depth 8", perSecond, under(work{pattern: "write", size: 120 << 10, depth: 8})},
			{"cp", "millrace cp of 100 MiB to empty storage", milliseconds, func(t target) contender { return copyToEmpty(t, 100<<20+512) }},
			{"cp-small", "millrace cp of 70,001 bytes", milliseconds, func(t target) contender { return copyToEmpty(t, 70_001) }},
			{"cp-back", "millrace cp of 256 MiB to tmpfs", milliseconds, copyBack},
			{"discard", "open, discard 64 MiB and close", milliseconds, discarder},
		} {
			register(comparison{name: fmt.Sprint("parity-", job.name, "/", scheme), title: job.title, unit: job.unit, lower: job.unit == milliseconds,
				goal: parityGoal, ours: job.measure(t), peers: []contender{job.measure(reference).called("our NVMe/TCP")}})
		}
	}
}

// copyToEmpty gives every scheme new pages to fill, as NFS has: a copy there makes a new file.
func copyToEmpty(t target, size int) contender {
	if t.server == ourNFS {
		t.format = strings.Replace(t.format, "disk.img", "copy.img", 1)
	}
	return contender{t.name, func() (figures, error) {
		_, err := t.use(func() (figures, error) {
			if t.server == ourNFS {
				return nil, os.WriteFile(filepath.Join(t.dir, "share", "copy.img"), nil, 0o600)
			}
			return nil, discard(t, volumeSize)
		})
		if err != nil {
			return nil, err
		}
		return copyTo(t, size).measure()
	}}
}

func copyBack(t target) contender {
	return contender{t.name, func() (figures, error) {
		if _, err := t.use(func() (figures, error) { return nil, fill(t.url()) }); err != nil {
			return nil, err
		}
		return copier(t.server, 0, func(source string) []string { return []string{"millrace", "cp", t.url(), source + ".copy"} }).measure()
	}}
}

func discard(t target, size int64) error {
	delete(filled, t.url())
	device, err := millrace.Open(context.Background(), t.url())
	if err != nil {
		return err
	}
	defer device.Close()
	if device.Info().MaxDiscard == 0 { // NFS version 3 has none
		return nil
	}
	return device.Discard(context.Background(), 0, size)
}

func discarder(t target) contender {
	return contender{t.name, func() (figures, error) {
		return t.use(func() (figures, error) {
			const rounds = 5
			start := time.Now()
			for range rounds {
				if err := discard(t, 64<<20); err != nil {
					return nil, err
				}
			}
			return figures{milliseconds: time.Since(start).Seconds() * 1e3 / rounds}, nil
		})
	}}
}
