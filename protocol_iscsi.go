package millrace

import (
	"github.com/millrace-storage/millrace/internal/iscsi/iscsihost"
	"github.com/millrace-storage/millrace/internal/iscsi/iscsitarget"
	"github.com/millrace-storage/millrace/internal/protocol"
)

func init() {
	register(&protocol.Protocol{
		Name:     "iscsi",
		Bindings: []protocol.Binding{{Scheme: "iser", Port: 3260, RDMA: true}, {Scheme: "iscsi", Port: 3260}},
		Serve:    iscsitarget.Serve,
		Options:  iscsihost.Options, NewDriver: iscsihost.NewDriver, List: iscsihost.List,
	})
}
