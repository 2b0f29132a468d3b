package scsihost_test

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/iscsi/iscsihost"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
	"github.com/millrace-storage/millrace/internal/srp"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// targetPDU is about the command of Exec.
func targetPDU(opcode, flags uint8, data string, fields map[iscsi.Field]uint32) []byte {
	var h iscsi.Header
	h.Reset(opcode, flags, scsihost.Depth)
	h.Set(iscsi.MaxCmdSN, 8)
	for field, value := range fields {
		h.Set(field, value)
	}
	be.PutUint32(h[4:], uint32(len(data)))
	return slices.Concat(h[:], []byte(data), make([]byte, -len(data)&3))
}

// seedReplies adds, for each transport, what a good target says to a login, a read and a write.
func seedReplies(f *testing.F) {
	for transport, prefix := range [][]byte{nil, {0x10, 27: 0}} {
		pdu := func(opcode, flags uint8, data string, fields map[iscsi.Field]uint32) []byte {
			return slices.Concat(prefix, targetPDU(opcode, flags, data, fields))
		}
		keys := "MaxRecvDataSegmentLength=512\x00FirstBurstLength=512\x00"
		if prefix != nil {
			keys = "RDMAExtensions=Yes\x00"
		}
		login := testbed.Script(pdu(iscsi.OpLoginResponse, 0x81, "AuthMethod=None\x00", nil), pdu(iscsi.OpLoginResponse, 0x87, keys, nil))
		good, block := pdu(iscsi.OpResponse, iscsi.FlagFinal, "", nil), string(testbed.Bytes(1, 512))
		for _, replies := range [][][]byte{
			{good, good},
			{
				pdu(iscsi.OpDataIn, 0, block, nil), pdu(iscsi.OpDataIn, iscsi.FlagFinal|iscsi.FlagStatus, block, map[iscsi.Field]uint32{iscsi.Offset: 512}),
				pdu(iscsi.OpR2T, iscsi.FlagFinal, "", map[iscsi.Field]uint32{iscsi.Offset: 512, iscsi.Desired: 1536}), good,
			},
			{pdu(iscsi.OpNopIn, iscsi.FlagFinal, "", nil), pdu(iscsi.OpAsync, iscsi.FlagFinal, "", nil), pdu(iscsi.OpReject, iscsi.FlagFinal, "", nil)},
			{pdu(iscsi.OpResponse, iscsi.FlagUnderflow, "\x00\x0e\x70\x00\x06\x00\x00\x00\x00\x06\x00\x00\x00\x00\x29\x00", map[iscsi.Field]uint32{iscsi.Residual: 9})},
		} {
			f.Add(uint8(transport), false, slices.Concat(login, testbed.Script(replies...)))
		}
		f.Add(uint8(transport), true, slices.Concat(login, testbed.Script(
			pdu(iscsi.OpTextResponse, iscsi.FlagContinue, "TargetName=", nil), pdu(iscsi.OpTextResponse, iscsi.FlagFinal, "iqn.a:b\x00", nil),
			pdu(iscsi.OpLogoutResponse, iscsi.FlagFinal, "", nil))))
	}
	good := (&srp.Response{Tag: scsihost.Depth, Credits: 1}).Append(nil)
	f.Add(uint8(2), false, testbed.Script(srp.AppendCommon(nil, srp.TypeCreditRequest, 1), good, good, srp.AppendCommon(nil, srp.TypeTargetLogout, 1)))
}

// FuzzTargetReplies answers our initiators with any messages. They must end, and keep within the caller's slices.
func FuzzTargetReplies(f *testing.F) {
	seedReplies(f)
	e := testbed.NewEngine(f)
	route, arrivals := testbed.Listen(f, testbed.NewEngine(f), srp.Marshal(srp.Accept{Type: srp.TypeAccept, Credits: 4, MaxRequest: 4096}))
	f.Fuzz(func(t *testing.T, transport uint8, discovery bool, script []byte) {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		scheme, memory, done := schemes[int(transport)%len(schemes)], make([]byte, 4096), make(chan struct{})
		go func() {
			defer close(done)
			if discovery && scheme != "srp" {
				_, _ = iscsihost.List(ctx, initiator.Target{Scheme: scheme, Engine: e}, e.Vectors()[0], route)
			} else if c, err := dial(ctx, e, scheme, route, [16]byte{1}); err == nil {
				if _, moved, _ := c.Exec(ctx, scsi.Block16(scsi.OpRead16, 0, 0, 2), memory[:1024], false); moved < 0 || moved > 1024 {
					t.Errorf("%d of 1024 bytes were read", moved)
				}
				_, _, _ = c.Exec(ctx, scsi.Block16(scsi.OpWrite16, 0, 0, 4), memory[2048:], true)
				c.End(engine.ErrFinished)
			}
		}()
		target := <-arrivals
		target.Next(t)
		target.Play(testbed.Messages(script))
		target.End(engine.ErrFinished)
		if <-done; ctx.Err() != nil || !bytes.Equal(memory[1024:], make([]byte, 3072)) {
			t.Fatalf("the host hung (%v), or changed more than the read's slice", ctx.Err())
		}
	})
}
