package millrace

import (
	"github.com/millrace-storage/millrace/internal/nvme/nvmehost"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetarget"
	"github.com/millrace-storage/millrace/internal/protocol"
)

func init() {
	register(&protocol.Protocol{
		Name:     "nvme",
		Bindings: []protocol.Binding{{Scheme: "nvme+rdma", Port: 4420, RDMA: true}, {Scheme: "nvme+tcp", Port: 4420}},
		Serve:    nvmetarget.Serve,
		Options:  nvmehost.Options, NewDriver: nvmehost.NewDriver, List: nvmehost.List,
	})
}
