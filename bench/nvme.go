package main

// packages: ucx-utils fio

import (
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
	"time"
)

const ourNQN = "nqn.2027-01.local.millrace:bench:disk"

var (
	spdkInMemory = spdkNVMe(spdkMalloc)
	manyReaders  = work{pattern: "randread", size: 4096, depth: 8, connections: 64}
)

func init() {
	register(
		comparison{name: "floor/read", title: "NVMe/RDMA, 4 KiB reads, depth 128", unit: perSecond, goal: 0.7,
			ours: ourNVMeRDMA.under(deepReads), peers: []contender{floor(deepReads.depth)}},
		comparison{name: "floor/latency", title: "NVMe/RDMA, depth 1, poll queue", unit: median, lower: true, goal: 0.8,
			ours: ourNVMeRDMA.under(singleReads), peers: []contender{floor(1)}},
	)
	againstSPDK := func(name, title string, goal float64, ours target, theirs []target, w work) comparison {
		return comparison{name: "nvme-tcp/" + name, title: title, unit: perSecond, goal: goal, ours: ours.under(w), peers: allUnder(theirs, w)}
	}
	ourFile, spdkFile := target{ourServer("nvme", filledFile), ourNVMeTCP.format}, spdkNVMe(spdkAIO)
	register(
		againstSPDK("file-read", "file in tmpfs, 4 KiB reads, depth 128", 2, ourFile, spdkFile, deepReads),
		againstSPDK("file-write", "file in tmpfs, 4 KiB writes, depth 128", 2, ourFile, spdkFile, deepWrites),
		againstSPDK("read", "memory, 4 KiB reads, depth 128", 1.3, ourNVMeTCP, spdkInMemory, deepReads),
		againstSPDK("write", "memory, 4 KiB writes, depth 128", 1.5, ourNVMeTCP, spdkInMemory, deepWrites),
		againstSPDK("large-read", "memory, 128 KiB reads, depth 8", 1.5, target{ourServer("nvme", inMemory), ourNVMeTCP.format}, spdkInMemory, largeReads),
		againstSPDK("connections", "memory, 4 KiB reads, 64 connections of depth 8", 1.25, ourNVMeTCP, spdkInMemory, manyReaders),
		comparison{name: "nvme-tcp/latency", title: "memory, depth 1", unit: median, also: []string{tail}, lower: true, goal: 1,
			ours: ourNVMeTCP.under(singleReads), peers: allUnder(spdkInMemory, singleReads)},
		comparison{name: "nvme-tcp/spdk-client", title: "4 KiB reads, depth 128, driven by spdk_nvme_perf", unit: perSecond, goal: 1,
			ours:  underSPDKPerf(ourNVMeTCP, ourNQN, deepReads),
			peers: each(spdkInMemory, func(t target) contender { return underSPDKPerf(t, spdkNQN, deepReads) })},
	)
	ourDisk := target{ourServer("nvme", func(string) (string, error) { return fileOnDisk() }, "--direct"), ourNVMeTCP.format}
	for _, pattern := range []string{"read", "write"} {
		w := work{pattern: "rand" + pattern, size: 4096, depth: 32, connections: 1}
		register(comparison{name: "nvme-tcp/disk-" + pattern, title: "file on disk, direct 4 KiB " + pattern + "s, depth 32", unit: perSecond, goal: 0.9,
			ours: ourDisk.under(w), peers: []contender{localFio(w)}})
	}
	register(
		comparison{name: "nvme-rdma/read", title: "software provider, 4 KiB reads, depth 128", unit: perSecond, goal: 0.9,
			ours: ourNVMeRDMA.under(deepReads), peers: []contender{ourNVMeTCP.under(deepReads).called("our NVMe/TCP")}},
		comparison{name: "nvme-rdma/write", title: "software provider, 4 KiB writes, depth 128", unit: perSecond, goal: 0.9,
			ours: ourNVMeRDMA.under(deepWrites), peers: []contender{ourNVMeTCP.under(deepWrites).called("our NVMe/TCP")}},
		comparison{name: "nvme-rdma/ucx", title: "4 KiB writes, against puts over TCP", unit: perSecond, goal: 4,
			ours: ourNVMeRDMA.under(deepWrites), peers: []contender{{"UCX", ucxPuts}}},
	)
}

var fileOnDisk = sync.OnceValues(func() (string, error) {
	path, err := filledFile(temporary("/var/tmp"))
	if err == nil {
		_, err = execute("sync", path)
	}
	return path, err
})

var fioRate = regexp.MustCompile(`"iops" : ([1-9][\d.]*)`)

func localFio(w work) contender {
	return contender{"fio, io_uring", func() (figures, error) {
		path, err := fileOnDisk()
		if err != nil {
			return nil, err
		}
		output, err := execute("taskset", "-c", "0", "fio", "--name=local", "--filename="+path, "--ioengine=io_uring", "--direct=1", "--rw="+w.pattern,
			"--bs="+strconv.Itoa(w.size), "--iodepth="+strconv.Itoa(w.depth), "--time_based", fmt.Sprintf("--runtime=%dms", duration.Milliseconds()), "--output-format=json")
		return rateIn(output, fioRate, err)
	}}
}

var ucxRate = regexp.MustCompile(`(?m)^Final:.*\s(\d+)\s*$`)

// ucxPuts starts both ends itself, since the server takes one connection and then exits.
func ucxPuts() (figures, error) {
	lastPort++
	perftest := []string{"env", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "ucx_perftest", "-p", strconv.Itoa(lastPort)}
	if _, err := exec.LookPath("ucx_perftest"); err != nil {
		return nil, fmt.Errorf("UCX %w", errAbsent)
	}
	listener := exec.Command("taskset", append([]string{"-c", "0"}, perftest...)...)
	if err := listener.Start(); err != nil {
		return nil, err
	}
	defer func() { _, _ = listener.Process.Kill(), listener.Wait() }()
	time.Sleep(300 * time.Millisecond)
	output, err := execute(append(perftest, "127.0.0.1", "-t", "ucp_put_bw", "-s", "4096", "-O", "128", "-n", strconv.Itoa(int(150_000*duration.Seconds())))...)
	return rateIn(output, ucxRate, err)
}
