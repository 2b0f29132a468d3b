// Package nvmehost is the NVMe over Fabrics host, over RDMA and TCP.
package nvmehost

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
)

// Options are the URL parameters of NVMe, named as in Linux.
var Options = []string{"hostnqn", "hostid", "hdr_digest", "data_digest", hostKeyOption, controllerKeyOption}

// maxDiscoveryRecords bounds what a server can make its host read.
const maxDiscoveryRecords = 1 << 16

type driver struct {
	initiator.Target
	name    *initiator.Name
	hostNQN string
	hostID  uuid.UUID
	digests uint8

	hostKey, controllerKey *dhchap.Key

	mu        sync.Mutex
	namespace uint32 // zero until the first active one is known
}

// NewDriver implements protocol.Protocol.
func NewDriver(t initiator.Target) (initiator.Driver, error) { return newDriver(t) }

func newDriver(t initiator.Target) (*driver, error) {
	d := &driver{Target: t, hostNQN: t.Options.Get("hostnqn"), hostID: uuid.New()}
	name := t.Name
	if subsystem, number, found := strings.CutLast(t.Name, "/"); found {
		n, err := strconv.ParseUint(number, 10, 32)
		if err == nil && n != 0 && n != nvme.AllNamespaces {
			name, d.namespace = subsystem, uint32(n)
		} else if err == nil || !strings.HasPrefix(t.Name, "nqn.") {
			return nil, fmt.Errorf("%q is not a namespace: they are numbered from 1", number)
		}
	}
	if t.Options.Has("hostid") {
		var err error
		if d.hostID, err = uuid.Parse(t.Options.Get("hostid")); err != nil {
			return nil, fmt.Errorf("hostid is not a UUID: %w", err)
		}
	}
	if d.hostNQN == "" {
		system, _ := os.ReadFile("/etc/nvme/hostnqn") // most machines have none
		if d.hostNQN = strings.TrimSpace(string(system)); d.hostNQN == "" {
			d.hostNQN = "nqn.2014-08.org.nvmexpress:uuid:" + d.hostID.String()
		}
	}
	if max(len(d.hostNQN), len(name)) > nvme.MaxNQN {
		return nil, fmt.Errorf("an NQN has at most %d bytes", nvme.MaxNQN)
	}
	d.name = initiator.NewName(name, strings.HasPrefix(name, "nqn."))
	for option, digest := range map[string]uint8{"hdr_digest": nvmetcp.HeaderDigest, "data_digest": nvmetcp.DataDigest} {
		if on, err := t.Switch(option, "nvme+tcp"); err != nil {
			return nil, err
		} else if on {
			d.digests |= digest
		}
	}
	return d, d.loadKeys()
}

// List implements protocol.Protocol.
func List(ctx context.Context, t initiator.Target, v *engine.Vector, route engine.Route) ([]initiator.Offer, error) {
	d, err := newDriver(t)
	if err != nil {
		return nil, err
	}
	return d.discover(ctx, v, route)
}

func (d *driver) discover(ctx context.Context, v *engine.Vector, route engine.Route) ([]initiator.Offer, error) {
	c, err := d.associate(ctx, v, route, nvme.DiscoveryNQN, func(error) {})
	if err != nil {
		return nil, err
	}
	defer c.Close(false)
	var before nvme.DiscoveryHeader
	var names []string
	// The log is read in pieces, so it is whole only if its header is the same afterwards.
	for first := true; ; first = false {
		var header nvme.DiscoveryHeader
		page, err := c.readLog(ctx, nvme.LogDiscovery, 0, nvme.DiscoveryRecordSize)
		if err == nil {
			err = nvme.Unmarshal(page, &header)
		}
		switch {
		case err != nil:
			return nil, err
		case header.Records > maxDiscoveryRecords:
			return nil, initiator.ProtocolError("%d discovery records", header.Records)
		case !first && header == before:
			return initiator.OffersOf(names), nil
		}
		before = header
		if names, err = c.readSubsystems(ctx, int(header.Records)); err != nil {
			return nil, err
		}
	}
}

func (c *controller) readSubsystems(ctx context.Context, records int) (names []string, err error) {
	perRead := min(c.maxTransfer(), 64<<10) / nvme.DiscoveryRecordSize
	for at := 0; at < records; at += perRead {
		page, err := c.readLog(ctx, nvme.LogDiscovery, (1+at)*nvme.DiscoveryRecordSize, min(perRead, records-at)*nvme.DiscoveryRecordSize)
		if err != nil {
			return nil, err
		}
		for record := range slices.Chunk(page, nvme.DiscoveryRecordSize) {
			var entry nvme.DiscoveryEntry
			if nvme.Unmarshal(record, &entry) == nil && entry.Type == nvme.SubsystemNVM {
				names = append(names, nvme.Text(entry.Subsystem[:]))
			}
		}
	}
	return names, nil
}
