package scsihost_test

import (
	"bytes"
	"testing"

	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestOurInitiatorKeepsToATargetsSmallLimits(t *testing.T) {
	const segment, burst = 514, 1500
	e, data := testbed.NewEngine(t), testbed.Bytes(1, 8192)
	route, arrivals := testbed.Listen(t, testbed.NewEngine(t), nil)
	done := make(chan error, 1)
	go func() {
		c, err := dial(t.Context(), e, "iscsi", route, [16]byte{1})
		if err == nil {
			_, _, err = c.Exec(t.Context(), scsi.Block16(scsi.OpWrite16, 0, 0, 16), data, true)
		}
		done <- err
	}()
	target, stream := <-arrivals, []byte(nil)
	take := func(n int) (p []byte) {
		for len(stream) < n {
			more := target.Next(t)
			if stream = append(stream, more...); more == nil {
				t.Fatal(<-done)
			}
		}
		p, stream = stream[:n], stream[n:]
		return p
	}
	receive := func() (*iscsi.Header, []byte) {
		h := (*iscsi.Header)(take(iscsi.HeaderSize))
		return h, take((h.DataLength() + 3) &^ 3)[:h.DataLength()]
	}
	for _, answer := range [][]byte{
		targetPDU(iscsi.OpLoginResponse, 0x81, "AuthMethod=None\x00", nil),
		targetPDU(iscsi.OpLoginResponse, 0x87, "MaxRecvDataSegmentLength=514\x00MaxBurstLength=1500\x00FirstBurstLength=1024\x00", nil),
	} {
		receive()
		target.Send(answer)
	}
	var got []byte
	for end := 0; len(got) < len(data); {
		h, part := receive()
		if got = append(got, part...); len(part) > segment || end > 0 && (len(got) > end || h.Has(iscsi.FlagFinal) != (len(got) == end)) {
			t.Fatalf("a PDU of %d bytes with flags %#x reaches %d, in a sequence that ends at %d", len(part), h[1], len(got), end)
		}
		if h.Has(iscsi.FlagFinal) && len(got) < len(data) {
			end = min(len(got)+burst, len(data))
			target.Send(targetPDU(iscsi.OpR2T, iscsi.FlagFinal, "", map[iscsi.Field]uint32{iscsi.Offset: uint32(len(got)), iscsi.Desired: uint32(end - len(got))}))
		}
	}
	target.Send(targetPDU(iscsi.OpResponse, iscsi.FlagFinal, "", nil))
	if err := <-done; err != nil || !bytes.Equal(got, data) {
		t.Errorf("other data came, or: %v", err)
	}
}
