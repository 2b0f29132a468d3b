package srptarget_test

import (
	"log/slog"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/srp"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// FuzzChannel logs in with any request, and sends any information units.
func FuzzChannel(f *testing.F) {
	request, memory := srp.Marshal(login(0)), testbed.Memory
	memory.Length = 1024
	for _, opcode := range []uint8{scsi.OpRead16, scsi.OpWrite16, scsi.OpCompareAndWrite, scsi.OpInquiry, scsi.OpReserve6, scsi.OpPersistentOut} {
		command := srp.Command{
			Tag: 1, CDB: scsi.Block16(opcode, 0, 0, 2), Outbound: opcode != scsi.OpRead16 && opcode != scsi.OpInquiry, Memory: []rdma.Remote{memory},
		}
		f.Add(request, testbed.Script(command.Append(nil), immediateWrite(2, make([]byte, 512))))
	}
	for _, function := range []uint8{1, 2, 4, 8} {
		f.Add(request, testbed.Script(immediateWrite(1, make([]byte, 512)), []byte{srp.TypeFunction, 15: 9, 30: function, 39: 1, 47: 0}, []byte{srp.TypeLogout, 15: 0}))
	}
	server := testbed.Serve(f, millrace.Config{Volumes: []millrace.Volume{{Name: "disk", Source: "mem:1M"}}, Logger: slog.New(slog.DiscardHandler)})
	testbed.FuzzRDMATarget(f, server, server.URL("srp", "disk"))
}
