package iscsitarget_test

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestAWriteThatIsPartlyImmediateHasNoResidual(t *testing.T) {
	h, data := logIn(t, serve(t, memoryDisk), "disk", 1), testbed.Bytes(1, 34*512)
	h.send(h.command(write(3, 34), iscsi.FlagWrite, len(data)), data[:8192])
	if status, result, _ := h.finish(data); result != scsi.Good || status.Has(iscsi.FlagOverflow|iscsi.FlagUnderflow) {
		t.Fatalf("got %v with flags %#x", result, status[1])
	}
	h.expectBlocks(3, data)
}

func TestEveryPDUAndSequenceFitsSmallLimits(t *testing.T) {
	const segment, burst = 514, 1500
	h := logIn(t, serve(t, memoryDisk), "disk", 1, fmt.Sprint("MaxRecvDataSegmentLength=", segment), fmt.Sprint("MaxBurstLength=", burst))
	data := testbed.Bytes(2, 8192)
	h.send(h.command(write(0, 16), iscsi.FlagWrite, len(data)), nil)
	for sent := 0; sent < len(data); {
		r2t, _ := h.expect(iscsi.OpR2T)
		if sent += int(r2t.Get(iscsi.Desired)); r2t.Get(iscsi.Desired) > burst {
			t.Fatalf("an R2T for %d bytes", r2t.Get(iscsi.Desired))
		}
		h.sendData(r2t, data)
	}
	h.expect(iscsi.OpResponse)
	h.send(h.command(read(0, 16), iscsi.FlagRead, len(data)), nil)
	var got []byte
	for sequence := 0; len(got) < len(data); {
		header, part := h.expect(iscsi.OpDataIn)
		if got, sequence = append(got, part...), sequence+len(part); len(part) > segment || sequence > burst {
			t.Fatalf("a PDU of %d bytes in a sequence of %d", len(part), sequence)
		} else if header.Has(iscsi.FlagFinal) {
			sequence = 0
		}
	}
	if string(got) != string(data) {
		t.Fatal("other data came back")
	}
}

func TestBadLoginsAreRefusedWithTheirStatus(t *testing.T) {
	const name, target = "InitiatorName=iqn.2027-01.example:host", "TargetName=" + iqnPrefix + "disk"
	server := serve(t, memoryDisk,
		millrace.Volume{Name: "secret", Source: "mem:1M", Secrets: millrace.Secrets{CHAPUser: "u", CHAPSecret: "twelve bytes or more"}},
		millrace.Volume{Name: "private", Source: "mem:1M", Allow: []string{"iqn.2027-01.example:other"}})
	for _, c := range []struct {
		want iscsi.LoginStatus
		keys []string
	}{
		{0, []string{name, strings.ToUpper(target[:1]) + target[1:11] + strings.ToUpper(target[11:])}},
		{iscsi.LoginMissingParameter, []string{target}},
		{iscsi.LoginMissingParameter, []string{name}},
		{iscsi.LoginMissingParameter, []string{name + "\n", target}},
		{iscsi.LoginNotFound, []string{name, target + "2"}},
		{iscsi.LoginUnauthorized, []string{name, "TargetName=" + iqnPrefix + "private"}},
		{iscsi.LoginUnauthenticated, []string{name, "TargetName=" + iqnPrefix + "secret"}}, // it skips the security stage
		{iscsi.LoginBadSessionType, []string{name, "SessionType=Other"}},
		{iscsi.LoginInitiatorError, []string{name, target, "no value"}},
		{iscsi.LoginInitiatorError, []string{name, target, "MaxBurstLength=0"}},
		{iscsi.LoginInitiatorError, []string{name, target, "ImmediateData=No", "ImmediateData=Yes"}},
		{iscsi.LoginInitiatorError, []string{name, target, "X=" + strings.Repeat("x", 9000)}},
	} {
		h := dial(t, server)
		if got := h.login(1, c.keys...); got != c.want {
			t.Errorf("%.80q: got %v, want %v", c.keys, got, c.want)
		} else if got != 0 {
			h.expectHangUp()
		}
	}
}

func TestMalformedPDUsWriteNothing(t *testing.T) {
	server, data := serve(t, memoryDisk), testbed.Bytes(3, 1024)
	afterR2T := func(change func(*iscsi.Header), length int) func(*host) {
		return func(h *host) {
			h.send(h.command(write(0, 2), iscsi.FlagWrite, 1024), nil)
			r2t, _ := h.expect(iscsi.OpR2T)
			r2t[0] = iscsi.OpDataOut
			change(r2t)
			h.send(r2t, testbed.Bytes(3, length))
		}
	}
	for name, misbehave := range map[string]func(*host){
		"more data than expected": func(h *host) { h.send(h.command(write(0, 1), iscsi.FlagWrite, 512), data) },
		"data with a read":        func(h *host) { h.send(h.command(write(0, 2), iscsi.FlagRead, 1024), data) },
		"unsolicited data":        afterR2T(func(h *iscsi.Header) { h.Set(iscsi.TransferTag, iscsi.NoTag) }, 1024),
		"a wrong offset":          afterR2T(func(h *iscsi.Header) { h.Set(iscsi.Offset, 512) }, 512),
		"a long burst":            afterR2T(func(*iscsi.Header) {}, 1536),
		"a short burst":           afterR2T(func(*iscsi.Header) {}, 512),
		"a huge segment": func(h *host) {
			header := h.command(write(0, 2), iscsi.FlagWrite, 1<<24)
			header[5] = 0xff
			_, _ = h.conn.Write(header[:])
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := logIn(t, server, "disk", 1)
			misbehave(h)
			h.expectHangUp()
			logIn(t, server, "disk", 2).expectBlocks(0, make([]byte, 1024))
		})
	}
	h := logIn(t, server, "disk", 1)
	afterR2T(func(h *iscsi.Header) { h.Set(iscsi.DataSN, 7) }, 1024)(h)
	if _, result, _ := h.finish(nil); result != scsi.DataDamaged {
		t.Errorf("a wrong DataSN gives %v", result)
	}
	h.send(h.request(iscsi.OpSNACK|iscsi.Immediate, iscsi.FlagFinal), nil)
	h.expect(iscsi.OpReject)
	h.expectBlocks(0, make([]byte, 1024))
}

func (h *host) abort(task *iscsi.Header) {
	request := h.request(iscsi.OpFunction|iscsi.Immediate, iscsi.FlagFinal|1)
	request.Set(iscsi.ReferencedTag, task.Get(iscsi.TaskTag))
	h.send(request, nil)
}

func TestAnAbortWaitsForItsWriteAndSilencesIt(t *testing.T) {
	volume, data := newSlowVolume(), testbed.Bytes(4, 512)
	h := logIn(t, serve(t, millrace.Volume{Name: "disk", Backend: volume}), "disk", 1)
	running, waiting := h.command(write(0, 1), iscsi.FlagWrite, 512), h.command(write(64, 1), iscsi.FlagWrite, 512)
	h.send(running, data)
	h.send(waiting, nil)
	r2t, _ := h.expect(iscsi.OpR2T)
	<-volume.entered

	h.abort(waiting)
	h.expect(iscsi.OpFunctionResponse)
	h.sendData(r2t, data) // it was already on its way
	h.abort(running)
	h.sync()
	close(volume.release)
	response, _ := h.expect(iscsi.OpFunctionResponse)
	if window := response.Get(iscsi.MaxCmdSN) - response.Get(iscsi.ExpCmdSN) + 1; response[2] != 0 || window != 256 {
		t.Errorf("the answer is %d, with a window of %d", response[2], window)
	}
	h.expectBlocks(64, make([]byte, 512))
}

func TestAReinstatedSessionWritesAfterTheOldOne(t *testing.T) {
	volume, stale, fresh := newSlowVolume(), testbed.Bytes(5, 512), testbed.Bytes(6, 512)
	server := serve(t, millrace.Volume{Name: "disk", Backend: volume})
	old := logIn(t, server, "disk", 1)
	old.send(old.command(write(0, 1), iscsi.FlagWrite, 512), stale)
	old.send(old.command(write(0, 2), iscsi.FlagWrite, 1024), append(stale, stale...))
	old.sync()
	<-volume.entered

	h := logIn(t, server, "disk", 1)
	old.expectHangUp()
	h.send(h.command(write(0, 1), iscsi.FlagWrite, 512), fresh)
	h.sync()
	close(volume.release)
	h.expect(iscsi.OpResponse)
	h.expectBlocks(0, append(fresh, make([]byte, 512)...))
}

func TestAnOrderedTaskSeparatesTheOthers(t *testing.T) {
	const ordered, headOfQueue = 2, 3
	volume, data := newSlowVolume(), testbed.Bytes(7, 512)
	h := logIn(t, serve(t, millrace.Volume{Name: "disk", Backend: volume}), "disk", 1)
	first := h.tag + 1
	h.send(h.command(write(0, 1), iscsi.FlagWrite, 512), data)
	h.send(h.command(write(64, 1), iscsi.FlagWrite|ordered, 512), data)
	h.send(h.command(scsi.CDB{}, 0, 0), nil)
	h.send(h.command(scsi.CDB{}, headOfQueue, 0), nil)
	for i, want := range []uint32{3, 0, 1, 2} {
		if response, _ := h.expect(iscsi.OpResponse); response.Get(iscsi.TaskTag) != first+want {
			t.Errorf("answer %d is for command %d, not %d", i, response.Get(iscsi.TaskTag)-first, want)
		}
		if i == 0 {
			close(volume.release)
		}
	}
	h.expectBlocks(64, data)
}

func TestDiscoveryBracketsIPv6AndContinuesALongList(t *testing.T) {
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6")
	}
	probe.Close()
	config := millrace.Config{Listen: []string{"::1"}, Protocols: []string{"iscsi"}}
	for i := range 20 {
		config.Volumes = append(config.Volumes, millrace.Volume{Name: fmt.Sprint("disk", i), Source: "null:1M"})
	}
	h := dial(t, testbed.Serve(t, config))
	if status := h.login(1, "InitiatorName=iqn.2027-01.example:host", "SessionType=Discovery", "MaxRecvDataSegmentLength=512"); status != 0 {
		t.Fatal(status)
	}
	var list []byte
	for tag, ask := uint32(iscsi.NoTag), "SendTargets=All\x00"; tag != iscsi.NoTag || ask != ""; ask = "" {
		request := h.request(iscsi.OpText, iscsi.FlagFinal)
		request.Set(iscsi.TransferTag, tag)
		h.send(request, []byte(ask))
		response, part := h.expect(iscsi.OpTextResponse)
		if list, tag = append(list, part...), response.Get(iscsi.TransferTag); len(part) > 512 {
			t.Fatalf("a PDU of %d bytes", len(part))
		}
	}
	if n := strings.Count(string(list), fmt.Sprintf("TargetAddress=%s,1\x00", h.conn.RemoteAddr())); n != 20 {
		t.Errorf("%d portals in %q", n, list)
	}
	h.send(h.command(read(0, 1), iscsi.FlagRead, 512), nil)
	h.expect(iscsi.OpReject)
}

// FuzzSession sends any bytes, before or after a login. The server must outlive them.
func FuzzSession(f *testing.F) {
	server, seed := serve(f, memoryDisk), &host{}
	for opcode := range 256 {
		f.Add(true, frame(seed.command(scsi.CDB{uint8(opcode), 4: 1, 8: 1, 13: 1}, iscsi.FlagWrite, 512), testbed.Bytes(8, 512)))
		seed.cmdSN = 0
	}
	for opcode := range uint8(8) {
		f.Add(opcode != iscsi.OpLogin, frame(seed.request(opcode|iscsi.Immediate, 0x87), []byte("InitiatorName=i\x00SessionType=Discovery\x00SendTargets=All\x00")))
	}
	f.Fuzz(func(t *testing.T, loggedIn bool, input []byte) {
		var h *host
		if loggedIn {
			h = logIn(t, server, "disk", 1)
		} else {
			h = dial(t, server)
		}
		_, _ = h.conn.Write(input)
		_ = h.conn.(*net.TCPConn).CloseWrite()
		_, _ = io.Copy(io.Discard, h.conn)
		h.expectHangUp()
	})
}
