package scsihost

import (
	"testing"

	"github.com/millrace-storage/millrace/internal/scsi"
)

func FuzzAnswers(f *testing.F) {
	f.Add([]byte{7: 9, 10: 2, 14: 0xc0}, []byte{0, 0x83, 0, 6, 1, 3, 0, 2, 0xaa, 0xbb}, scsi.DataDiffers.AppendSense(nil, 1))
	f.Fuzz(func(t *testing.T, capacity, page, sense []byte) {
		if result := scsi.ParseResult(2, sense); result.Status() != 2 {
			t.Fatalf("a failure became %v", result)
		}
		a := answers{page, capacity, page, map[uint8][]byte{
			scsi.PageSerial: page, scsi.PageIdentifiers: page, scsi.PageBlockLimits: page, scsi.PageProvisioning: page,
		}}
		if d, err := a.describe(); err == nil && (d.info.Size <= 0 || d.info.MaxTransfer < d.info.BlockSize || d.info.BlockSize > len(zeroBlock)) {
			t.Fatalf("accepted %+v", d.info)
		}
	})
}
