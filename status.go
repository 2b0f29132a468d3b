package millrace

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/millrace-storage/millrace/internal/target"
)

const retryInterval = time.Second

// Counters is what hosts have done. Busy, divided by the operations, is the mean time that one spent
// waiting for its storage.
type Counters = target.Counters

// Status is a server at one moment.
type Status struct {
	Name    string         `json:"name"`
	Volumes []VolumeStatus `json:"volumes"`
	Gaps    []Gap          `json:"gaps"`
	Vectors []VectorStats  `json:"vectors"`
}

// VolumeStatus is a volume that is served. Its counters include the hosts that have left.
type VolumeStatus struct {
	Name   string       `json:"name"`
	Folder string       `json:"folder,omitempty"`
	Disks  []DiskStatus `json:"disks"`
	Counters
	Hosts []HostStatus `json:"hosts"`
}

// DiskStatus is one namespace or LUN.
type DiskStatus struct {
	LUN       int    `json:"lun"`
	Source    string `json:"source,omitempty"`
	ID        string `json:"id"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	ReadOnly  bool   `json:"read_only"`
}

// HostStatus is one host's session with one volume.
type HostStatus struct {
	Session uint64 `json:"session"`
	// Name is whatever the host calls itself: escape it before printing it.
	Name        string     `json:"name"`
	Address     netip.Addr `json:"address"`
	Protocol    string     `json:"protocol"`
	Connections int        `json:"connections"`
	Counters
}

// Gap is a volume or an address that is configured but missing. The server tries it again every second.
type Gap struct {
	Volume  string `json:"volume,omitempty"`
	Address string `json:"address,omitempty"`
	Cause   string `json:"cause"`
}

// view is what the latest change left, for those who must not wait for the next. It never changes.
type view struct {
	volumes  []*served // by name
	gaps     []Gap
	places   []place
	services []service
}

// Status never waits for a back end, nor for a reload.
func (s *Server) Status() Status {
	view := s.view.Load()
	status := Status{Name: s.Name(), Volumes: []VolumeStatus{}, Gaps: append([]Gap{}, view.gaps...), Vectors: s.Vectors()}
	attachments, departed := s.catalog.Census()
	slices.SortFunc(attachments, func(a, b *target.Attachment) int { return cmp.Compare(a.Session, b.Session) })
	hosts := map[string][]HostStatus{}
	for _, a := range attachments {
		host := HostStatus{Session: a.Session, Name: a.Name, Address: a.Peer.Remote.Addr().Unmap(), Protocol: a.Protocol}
		host.Counters, host.Connections = a.Counters()
		hosts[a.Export().Name] = append(hosts[a.Export().Name], host)
	}
	for _, v := range view.volumes {
		row := VolumeStatus{Name: v.name, Folder: v.folder, Disks: []DiskStatus{}, Counters: departed[v.name], Hosts: append([]HostStatus{}, hosts[v.name]...)}
		for _, lun := range slices.Sorted(maps.Keys(v.disks)) {
			d := v.disks[lun]
			row.Disks = append(row.Disks, DiskStatus{lun, v.parts[lun].Source, d.ID.String(), d.Size(), d.BlockSize, d.ReadOnly})
		}
		for _, host := range row.Hosts {
			row.Add(host.Counters)
		}
		status.Volumes = append(status.Volumes, row)
	}
	return status
}

// publishView runs under the server's lock. It logs the gaps that open or close, and has them retried.
func (s *Server) publishView(gaps []Gap) {
	next := &view{gaps: gaps, places: s.network.places}
	next.volumes = slices.SortedFunc(maps.Values(s.volumes), func(a, b *served) int { return cmp.Compare(a.name, b.name) })
	for _, live := range s.network.services {
		next.services = append(next.services, service{Protocol: live.Protocol, target: live.target, listeners: slices.Clone(live.listeners)})
	}
	before := s.view.Swap(next).gaps
	for _, gap := range gaps {
		if !slices.ContainsFunc(before, gap.same) {
			s.log.Warn("missing, and will be retried", "what", gap.Volume+gap.Address, "cause", gap.Cause)
		}
	}
	for _, gap := range before {
		if !slices.ContainsFunc(gaps, gap.same) {
			s.log.Info("no longer missing", "what", gap.Volume+gap.Address)
		}
	}
	if len(gaps) > 0 && !s.retryRunning {
		s.retryRunning = true
		go s.retry()
	}
}

func (g Gap) same(other Gap) bool { return g.Volume == other.Volume && g.Address == other.Address }

func (s *Server) retry() {
	for {
		select {
		case <-s.closing:
			return
		case <-time.After(retryInterval):
		}
		if len(s.view.Load().gaps) == 0 {
			continue
		}
		if _, err := s.change(context.Background(), retrying, nil); err != nil && !s.closed.Load() {
			s.log.Warn("retry failed", "cause", err)
		}
	}
}
