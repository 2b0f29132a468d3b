package millrace

import (
	"github.com/millrace-storage/millrace/internal/nfs/nfsclient"
	"github.com/millrace-storage/millrace/internal/nfs/nfsserver"
	"github.com/millrace-storage/millrace/internal/protocol"
)

func init() {
	register(&protocol.Protocol{
		Name:     "nfs",
		Bindings: []protocol.Binding{{Scheme: "nfs+rdma", Port: 20049, RDMA: true}, {Scheme: "nfs", Port: 2049}},
		Folders:  true, Serve: nfsserver.Serve,
		Options: nfsclient.Options, NewDriver: nfsclient.NewDriver, List: nfsclient.List,
	})
}
