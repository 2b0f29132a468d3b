package iscsitarget_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func iserMessage(h *iscsi.Header, data []byte, buffer iscsi.Buffer) []byte {
	return slices.Concat(new(iscsi.ISER).Encode(h, len(data), buffer), data)
}

func (h *host) iserLogin(keys ...string) []byte {
	request := h.request(iscsi.OpLogin|iscsi.Immediate, iscsi.FlagTransit|iscsi.StageOperational<<2|iscsi.StageFullFeature)
	keys = append(keys, "InitiatorName=iqn.2027-01.example:host", "RDMAExtensions=Yes", "")
	return iserMessage(request, []byte(strings.Join(keys, "\x00")), iscsi.Buffer{})
}

// overISER connects, and returns a function that sends a message and checks the opcode of its answer.
func overISER(t *testing.T, serverURL string) (*testbed.Peer, func(message []byte, opcode uint8) (*iscsi.Header, []byte)) {
	p, err := testbed.DialRDMA(t, testbed.NewEngine(t), testbed.RouteTo(t, serverURL), iscsi.ISERPrivateData)
	testbed.Must(t, err)
	return p, func(message []byte, opcode uint8) (*iscsi.Header, []byte) {
		t.Helper()
		p.Send(message)
		h, data, _, err := iscsi.ParseISER(p.Next(t))
		if testbed.Must(t, err); h.Opcode() != opcode {
			t.Fatalf("got opcode %#x, want %#x", h.Opcode(), opcode)
		}
		return h, data
	}
}

func TestAnISERWriteThatIsPartlyImmediateHasNoResidual(t *testing.T) {
	server, h, data := serve(t, memoryDisk), &host{}, testbed.Bytes(1, 34*512)
	p, exchange := overISER(t, server.URL("iser", "disk"))
	exchange(h.iserLogin("TargetName="+iqnPrefix+"disk"), iscsi.OpLoginResponse)
	command := iserMessage(h.command(write(3, 34), iscsi.FlagWrite, len(data)), data[:8192], iscsi.Buffer{Remote: p.Expose(bytes.Clone(data[8192:])), Write: true})
	if status, _ := exchange(command, iscsi.OpResponse); status[3] != 0 || status.Has(iscsi.FlagOverflow|iscsi.FlagUnderflow) {
		t.Fatalf("got status %#x with flags %#x", status[3], status[1])
	}
	logIn(t, server, "disk", 1).expectBlocks(3, data)
}

func TestAnISERAbortWaitsForItsWriteAndSilencesIt(t *testing.T) {
	volume, h := newSlowVolume(), &host{}
	p, exchange := overISER(t, serve(t, millrace.Volume{Name: "disk", Backend: volume}).URL("iser", "disk"))
	exchange(h.iserLogin("TargetName="+iqnPrefix+"disk"), iscsi.OpLoginResponse)
	running := h.command(write(0, 1), iscsi.FlagWrite, 512)
	p.Send(iserMessage(running, testbed.Bytes(1, 512), iscsi.Buffer{}))
	<-volume.entered
	abort := h.request(iscsi.OpFunction|iscsi.Immediate, iscsi.FlagFinal|1)
	abort.Set(iscsi.ReferencedTag, running.Get(iscsi.TaskTag))
	p.Send(iserMessage(abort, nil, iscsi.Buffer{}))
	ping := iserMessage(h.request(iscsi.OpNopOut|iscsi.Immediate, iscsi.FlagFinal), nil, iscsi.Buffer{})
	exchange(ping, iscsi.OpNopIn)
	close(volume.release)
	if answer, _, _, err := iscsi.ParseISER(p.Next(t)); err != nil || answer.Opcode() != iscsi.OpFunctionResponse || answer[2] != 0 {
		t.Fatalf("got %x, %v", answer, err)
	}
	exchange(ping, iscsi.OpNopIn)
}

// Data moves by RDMA, so only text can exceed a segment.
func TestISERTextFitsASmallSegment(t *testing.T) {
	var volumes []millrace.Volume
	for i := range 20 {
		volumes = append(volumes, millrace.Volume{Name: fmt.Sprint("disk", i), Source: "null:1M"})
	}
	_, exchange := overISER(t, serve(t, volumes...).URL("iser", "disk0"))
	h, list := &host{}, ""
	exchange(h.iserLogin("SessionType=Discovery", "InitiatorRecvDataSegmentLength=512"), iscsi.OpLoginResponse)
	for tag, ask := uint32(iscsi.NoTag), "SendTargets=All\x00"; tag != iscsi.NoTag || ask != ""; ask = "" {
		request := h.request(iscsi.OpText, iscsi.FlagFinal)
		request.Set(iscsi.TransferTag, tag)
		response, part := exchange(iserMessage(request, []byte(ask), iscsi.Buffer{}), iscsi.OpTextResponse)
		if list, tag = list+string(part), response.Get(iscsi.TransferTag); len(part) > 512 {
			t.Fatalf("a PDU of %d bytes", len(part))
		}
	}
	if n := strings.Count(list, "TargetName="); n != len(volumes) {
		t.Errorf("%d targets in %q", n, list)
	}
}

// FuzzISERSession sends any messages, of which the seeds' first is a login.
func FuzzISERSession(f *testing.F) {
	add := func(then func(h *host) [][]byte, keys ...string) {
		h := &host{}
		f.Add(iscsi.ISERPrivateData, append(testbed.Script(h.iserLogin(keys...)), testbed.Script(then(h)...)...))
	}
	for _, opcode := range []uint8{scsi.OpWrite16, scsi.OpCompareAndWrite, scsi.OpWriteSame16, scsi.OpPersistentOut} {
		add(func(h *host) [][]byte {
			return [][]byte{
				iserMessage(h.command(scsi.Block16(opcode, 0, 0, 2), iscsi.FlagWrite, 1024), make([]byte, 512), iscsi.Buffer{Remote: testbed.Memory, Write: true}),
				iserMessage(h.command(read(0, 2), iscsi.FlagRead, 1024), nil, iscsi.Buffer{Remote: testbed.Memory, Read: true}),
			}
		}, "TargetName="+iqnPrefix+"disk")
	}
	for opcode := range uint8(iscsi.OpLogout + 1) {
		for _, key := range []string{"SessionType=Discovery", "TargetName=" + iqnPrefix + "disk"} {
			add(func(h *host) [][]byte {
				return [][]byte{iserMessage(h.request(opcode, iscsi.FlagFinal|1), []byte("SendTargets=All\x00"), iscsi.Buffer{})}
			}, key)
		}
	}
	server := testbed.Serve(f, millrace.Config{Volumes: []millrace.Volume{memoryDisk}, Logger: slog.New(slog.DiscardHandler)})
	testbed.FuzzRDMATarget(f, server, server.URL("iser", "disk"))
}
