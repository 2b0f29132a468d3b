package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
)

const spdkNQN = "nqn.2016-06.io.spdk:disk"

// object is a JSON object.
type object = map[string]any

func spdkCall(method string, params object) object { return object{"method": method, "params": params} }

func spdkProgram(name string) (string, error) {
	if os.Getenv("SPDK_BIN") == "" {
		return "", fmt.Errorf("SPDK %w: set SPDK_BIN to the folder with its programs", errAbsent)
	}
	return filepath.Join(os.Getenv("SPDK_BIN"), name), nil
}

// spdkDisk creates the block device named disk, given a folder in RAM.
type spdkDisk func(dir string) (object, error)

func spdkMalloc(string) (object, error) {
	return spdkCall("bdev_malloc_create", object{"name": "disk", "block_size": 512, "num_blocks": volumeSize / 512}), nil
}

func spdkAIO(dir string) (object, error) {
	path, err := filledFile(dir)
	return spdkCall("bdev_aio_create", object{"name": "disk", "block_size": 512, "filename": path}), err
}

// spdkSettings are the socket options that change SPDK's speed on loopback. Comparisons take the best.
var spdkSettings = []struct {
	name    string
	options object
}{
	{"SPDK", object{}},
	{"SPDK, copying sends", object{"enable_zerocopy_send_server": false}},
	{"SPDK, copying sends, no receive pipe", object{"enable_zerocopy_send_server": false, "enable_recv_pipe": false}},
}

// spdkServers returns one of SPDK's programs in each setting. Subsystem configures it, given a port.
func spdkServers(program string, disk spdkDisk, subsystem func(port int) object) (servers []*server) {
	for _, setting := range spdkSettings {
		servers = append(servers, &server{name: setting.name, command: func(port int, dir string) ([]string, error) {
			path, err := spdkProgram(program)
			if err != nil {
				return nil, err
			}
			device, err := disk(dir)
			if err != nil {
				return nil, err
			}
			setting.options["impl_name"] = "posix"
			config, err := json.Marshal(object{"subsystems": []object{
				{"subsystem": "sock", "config": []object{spdkCall("sock_impl_set_options", setting.options)}},
				{"subsystem": "bdev", "config": []object{device}},
				subsystem(port),
			}})
			if err == nil {
				err = os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600)
			}
			return []string{
				path, "--no-huge", "-s", "2048", "--no-pci", "-m", "1", "--disable-cpumask-locks",
				"-r", filepath.Join(dir, "rpc"), "-c", filepath.Join(dir, "config.json"),
			}, err
		}})
	}
	return servers
}

func spdkNVMe(disk spdkDisk) (targets []target) {
	for _, s := range spdkServers("nvmf_tgt", disk, func(port int) object {
		return object{"subsystem": "nvmf", "config": []object{
			spdkCall("nvmf_create_transport", object{"trtype": "TCP", "max_queue_depth": 256, "max_io_qpairs_per_ctrlr": 1024}),
			spdkCall("nvmf_create_subsystem", object{"nqn": spdkNQN, "allow_any_host": true}),
			spdkCall("nvmf_subsystem_add_ns", object{"nqn": spdkNQN, "namespace": object{"bdev_name": "disk"}}),
			spdkCall("nvmf_subsystem_add_listener", object{"nqn": spdkNQN, "listen_address": object{
				"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": strconv.Itoa(port),
			}}),
		}}
	}) {
		targets = append(targets, target{s, "nvme+tcp://%s/" + spdkNQN})
	}
	return targets
}

// each returns what measure makes of every target.
func each(targets []target, measure func(target) contender) (contenders []contender) {
	for _, t := range targets {
		contenders = append(contenders, measure(t))
	}
	return contenders
}

// allUnder puts every target under one load.
func allUnder(targets []target, w work) []contender {
	return each(targets, func(t target) contender { return t.under(w) })
}

var perfTotal = regexp.MustCompile(`(?m)^Total\s*:\s*([\d.]+)`)

// underSPDKPerf drives a target with SPDK's own client.
func underSPDKPerf(t target, nqn string, w work) contender {
	return contender{t.name, func() (figures, error) {
		perf, err := spdkProgram("spdk_nvme_perf")
		if err != nil {
			return nil, err
		}
		return t.use(func() (figures, error) {
			if err := fill(t.url()); err != nil {
				return nil, err
			}
			output, err := execute(perf, "--no-huge", "-s", "512", "-c", "2", "-w", w.pattern, "-q", strconv.Itoa(w.depth), "-o", strconv.Itoa(w.size),
				"-t", fmt.Sprint(math.Ceil(duration.Seconds())), "-r", fmt.Sprintf("trtype:tcp adrfam:IPv4 traddr:127.0.0.1 trsvcid:%d subnqn:%s", t.port, nqn))
			return rateIn(output, perfTotal, err)
		})
	}}
}

// rateIn finds a rate in a program's output.
func rateIn(output []byte, pattern *regexp.Regexp, err error) (figures, error) {
	if err != nil {
		return nil, err
	}
	match := pattern.FindSubmatch(output)
	if match == nil {
		return nil, fmt.Errorf("no result in: %s", output)
	}
	rate, err := strconv.ParseFloat(string(match[1]), 64)
	return figures{perSecond: rate}, err
}
