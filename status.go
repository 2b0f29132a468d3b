package millrace

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/millrace-storage/millrace/internal/target"
)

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
