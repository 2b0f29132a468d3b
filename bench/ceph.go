package main

// packages: ceph-mon ceph-osd ceph-common fio

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
)

// everyCore is where the cluster, the gateway and fio run: librbd and the OSD have many threads, and the
// scheduler places them as it would for a user.
func everyCore() string {
	online, err := os.ReadFile("/sys/devices/system/cpu/online")
	if err != nil {
		return fmt.Sprint("0-", runtime.NumCPU()-1)
	}
	return strings.TrimSpace(string(online))
}

// cephImage starts a cluster, which ends with this program's process namespace.
var cephImage = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(scratch(), "ceph")
	if _, err := execute("ceph-osd", "--version"); err != nil {
		return "", err
	}
	if _, err := execute("taskset", "-c", everyCore(), "lab/lib/ceph-cluster", dir); err != nil {
		return "", err
	}
	if err := os.Setenv("CEPH_CONF", filepath.Join(dir, "ceph.conf")); err != nil {
		return "", err
	}
	_, err := execute("rbd", "create", "--size", fmt.Sprint(volumeSize, "B"), "--image-feature", "layering", "rbd/disk")
	return "rbd:rbd/disk", err
})

func init() {
	gateway := target{ourServer("nvme", func(string) (string, error) { return cephImage() }), ourNVMeTCP.format}
	gateway.cores = everyCore()
	for _, pattern := range []string{"read", "write"} {
		w := work{pattern: "rand" + pattern, size: 4096, depth: 32, connections: 1}
		register(comparison{name: "ceph/" + pattern, title: "NVMe/TCP gateway, 4 KiB " + pattern + "s, depth 32", unit: perSecond, goal: 0.9, order: 1,
			noisy: true, ours: gateway.under(w), peers: []contender{rbdFio(w)}})
	}
}

// rbdFio drives the image with no gateway. Like one, it has no cache.
func rbdFio(w work) contender {
	return contender{"fio, rbd", func() (figures, error) {
		output, err := execute("taskset", "-c", everyCore(), "env", "CEPH_ARGS=--rbd-cache=false", "fio", "--name=rbd", "--ioengine=rbd", "--pool=rbd", "--rbdname=disk",
			"--rw="+w.pattern, "--bs="+strconv.Itoa(w.size), "--iodepth="+strconv.Itoa(w.depth), "--norandommap", "--time_based",
			fmt.Sprintf("--ramp_time=%dms", duration.Milliseconds()/5), fmt.Sprintf("--runtime=%dms", duration.Milliseconds()), "--output-format=json")
		return rateIn(output, fioRate, err)
	}}
}
