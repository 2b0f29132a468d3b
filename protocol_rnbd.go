package millrace

import (
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/rnbd"
)

func init() {
	register(&protocol.Protocol{
		Name:     "rnbd",
		Bindings: []protocol.Binding{{Scheme: "rnbd", Port: rnbd.Port, RDMA: true, LinuxNeedsCard: true}},
		Serve:    rnbd.Serve,
		Options:  rnbd.Options, NewDriver: rnbd.NewDriver, QueuePerCore: true,
	})
}
