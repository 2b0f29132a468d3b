package main

// packages: tgt

import (
	"fmt"
	"os/exec"
	"strconv"
	"time"
)

const peerIQN = "iqn.2016-06.io.spdk:disk"

var (
	ourSCSI  = ourServer("iscsi", inMemory)
	ourISCSI = target{ourSCSI, "iscsi://%s/disk"}
	ourISER  = target{ourSCSI, "iser://%s/disk"}
	ourSRP   = target{ourServer("srp", inMemory), "srp://%s/disk"}
)

func init() {
	tgt, spdk := target{tgtServer(), "iscsi://%s/" + peerIQN}, spdkISCSI()
	for _, load := range []struct {
		name string
		work
	}{{"read", deepReads}, {"write", deepWrites}} {
		title, ours := "memory, 4 KiB "+load.name+"s, depth 128", ourISCSI.under(load.work)
		nvme := []contender{ourNVMeRDMA.under(load.work).called("our NVMe/RDMA")}
		register(
			comparison{name: "iscsi/tgt-" + load.name, title: title, unit: perSecond, goal: 10, ours: ours, peers: []contender{tgt.under(load.work)}},
			comparison{name: "iscsi/spdk-" + load.name, title: title, unit: perSecond, goal: 1.3, ours: ours, peers: allUnder(spdk, load.work)},
			comparison{name: "iser/" + load.name, title: title, unit: perSecond, goal: 0.85, ours: ourISER.under(load.work), peers: nvme},
			comparison{name: "srp/" + load.name, title: title, unit: perSecond, goal: 0.85, ours: ourSRP.under(load.work), peers: nvme},
		)
	}
}

// tgtServer serves a file in RAM, since tgt has no memory volume.
func tgtServer() *server {
	return &server{
		name: "tgt",
		command: func(port int, dir string) ([]string, error) {
			return []string{"env", "TGT_IPC_SOCKET=" + dir + "/control", "tgtd", "-f", "--iscsi", fmt.Sprintf("portal=%s:%d", *address, port)}, installed("tgtd")
		},
		prepare: func(s *server) error {
			path, err := filledFile(s.dir)
			for _, step := range [][]string{
				{"--mode=target", "--op=new", "--targetname=" + peerIQN},
				{"--mode=logicalunit", "--op=new", "--lun=1", "--backing-store=" + path},
				{"--mode=target", "--op=update", "--name=MaxQueueCmd", "--value=" + strconv.Itoa(deepReads.depth)},
				{"--mode=target", "--op=bind", "--initiator-address=ALL"},
			} {
				if err == nil {
					_, err = execute(append([]string{"env", "TGT_IPC_SOCKET=" + s.dir + "/control", "tgtadm", "--lld=iscsi", "--tid=1"}, step...)...)
				}
			}
			return err
		},
	}
}

func installed(program string) error {
	if _, err := exec.LookPath(program); err != nil {
		return fmt.Errorf("%s %w", program, errAbsent)
	}
	return nil
}

func spdkISCSI() (targets []target) {
	for _, s := range spdkServers("iscsi_tgt", spdkMalloc, func(port int) object {
		return object{"subsystem": "iscsi", "config": []object{
			spdkCall("iscsi_set_options", object{"max_queue_depth": 256, "max_sessions": 8, "nop_in_interval": 0}),
			spdkCall("iscsi_create_portal_group", object{"tag": 1, "portals": []object{{"host": "127.0.0.1", "port": strconv.Itoa(port)}}}),
			spdkCall("iscsi_create_initiator_group", object{"tag": 1, "initiators": []string{"ANY"}, "netmasks": []string{"ANY"}}),
			spdkCall("iscsi_create_target_node", object{
				"name": peerIQN, "alias_name": "disk", "queue_depth": 256, "disable_chap": true,
				"luns": []object{{"bdev_name": "disk", "lun_id": 0}}, "pg_ig_maps": []object{{"pg_tag": 1, "ig_tag": 1}},
			}),
		}}
	}) {
		t := target{s, "iscsi://%s/" + peerIQN}
		s.prepare = func(*server) error { // the portal opens before the target exists
			for deadline := time.Now().Add(startTimeout); ; time.Sleep(10 * time.Millisecond) {
				if err := fill(t.url()); err == nil || time.Now().After(deadline) {
					return err
				}
			}
		}
		targets = append(targets, t)
	}
	return targets
}
