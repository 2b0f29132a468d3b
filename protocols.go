package millrace

import (
	"fmt"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace/internal/iscsi/iscsihost"
	"github.com/millrace-storage/millrace/internal/iscsi/iscsitarget"
	"github.com/millrace-storage/millrace/internal/nfs/nfsclient"
	"github.com/millrace-storage/millrace/internal/nfs/nfsserver"
	"github.com/millrace-storage/millrace/internal/nvme/nvmehost"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetarget"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/rnbd"
	"github.com/millrace-storage/millrace/internal/srp/srphost"
	"github.com/millrace-storage/millrace/internal/srp/srptarget"
)

// protocols is in the order in which they are started and listed. A TCP binding comes after its RDMA one.
var protocols = []*protocol.Protocol{
	{
		Name:     "nvme",
		Bindings: []protocol.Binding{{Scheme: "nvme+rdma", Port: 4420, RDMA: true}, {Scheme: "nvme+tcp", Port: 4420}},
		Serve:    nvmetarget.Serve, HostNames: true,
		Options: nvmehost.Options, NewDriver: nvmehost.NewDriver, List: nvmehost.List,
	},
	{
		Name:     "rnbd",
		Bindings: []protocol.Binding{{Scheme: "rnbd", Port: rnbd.Port, RDMA: true, LinuxNeedsCard: true}},
		Serve:    rnbd.Serve,
		Options:  rnbd.Options, NewDriver: rnbd.NewDriver, QueuePerCore: true,
	},
	{
		Name:     "srp",
		Bindings: []protocol.Binding{{Scheme: "srp", Port: 5555, RDMA: true}},
		Serve:    srptarget.Serve,
		Options:  srphost.Options, NewDriver: srphost.NewDriver,
	},
	{
		Name:     "iscsi",
		Bindings: []protocol.Binding{{Scheme: "iser", Port: 3260, RDMA: true}, {Scheme: "iscsi", Port: 3260}},
		Serve:    iscsitarget.Serve, HostNames: true,
		Options: iscsihost.Options, NewDriver: iscsihost.NewDriver, List: iscsihost.List,
	},
	{
		Name:     "nfs",
		Bindings: []protocol.Binding{{Scheme: "nfs+rdma", Port: 20049, RDMA: true}, {Scheme: "nfs", Port: 2049}},
		Serve:    nfsserver.Serve, Folders: true,
		Options: nfsclient.Options, NewDriver: nfsclient.NewDriver, List: nfsclient.List,
	},
}

// Protocols returns the names that Config.Protocols takes.
func Protocols() (names []string) {
	for _, p := range protocols {
		names = append(names, p.Name)
	}
	return names
}

func checkProtocol(name string) error {
	if !slices.Contains(Protocols(), name) {
		return fmt.Errorf("unknown protocol %q: choose from %s", name, strings.Join(Protocols(), ", "))
	}
	return nil
}

func bindingOf(scheme string) (*protocol.Protocol, protocol.Binding, error) {
	var schemes []string
	for _, p := range protocols {
		for _, b := range p.Bindings {
			if b.Scheme == scheme {
				return p, b, nil
			}
			schemes = append(schemes, b.Scheme+"://")
		}
	}
	return nil, protocol.Binding{}, fmt.Errorf("unknown scheme %q: choose from %s", scheme, strings.Join(schemes, ", "))
}
