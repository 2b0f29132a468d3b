package millrace

import (
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/srp/srphost"
	"github.com/millrace-storage/millrace/internal/srp/srptarget"
)

func init() {
	register(&protocol.Protocol{
		Name:     "srp",
		Bindings: []protocol.Binding{{Scheme: "srp", Port: 5555, RDMA: true}},
		Serve:    srptarget.Serve,
		Options:  srphost.Options, NewDriver: srphost.NewDriver,
	})
}
