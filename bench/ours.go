package main

import (
	"fmt"
	"slices"
	"strconv"
)

// ourServer runs millrace serve with one protocol, whose port the URL of any of its TCP-sharing schemes takes.
// The volume is named disk: source returns it, given a folder in RAM.
func ourServer(protocol string, source func(dir string) (string, error), flags ...string) *server {
	return &server{name: "Millrace", command: func(port int, dir string) ([]string, error) {
		volume, err := source(dir)
		return slices.Concat([]string{
			"millrace", "serve", "disk=" + volume, "--state-dir", dir, "--name", "bench", "--protocols", protocol, "--port", protocol + "=" + strconv.Itoa(port),
		}, flags), err
	}}
}

func inMemory(string) (string, error) { return fmt.Sprint("mem:", volumeSize), nil }

// Our NVMe targets, which are also what the other protocols are held against.
var (
	ourNVMe     = ourServer("nvme", inMemory)
	ourNVMeTCP  = target{ourNVMe, "nvme+tcp://%s/disk"}
	ourNVMeRDMA = target{ourNVMe, "nvme+rdma://%s/disk"}
)

// called returns the contender under another name.
func (c contender) called(name string) contender { return contender{name, c.measure} }
