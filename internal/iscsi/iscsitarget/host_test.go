package iscsitarget_test

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var be = binary.BigEndian

const iqnPrefix = "iqn.2027-01.local.millrace:test:"

func serve(tb testing.TB, volumes ...millrace.Volume) *millrace.Server {
	return testbed.Serve(tb, millrace.Config{Volumes: volumes, Protocols: []string{"iscsi", "srp", "nvme"}})
}

var memoryDisk = millrace.Volume{Name: "disk", Source: "mem:8M"}

// host is an initiator that sends whatever a test says.
type host struct {
	testing.TB
	conn       net.Conn
	cmdSN, tag uint32
	lun        int
}

func dial(tb testing.TB, server *millrace.Server) *host {
	tb.Helper()
	var address string
	for _, e := range server.Endpoints() {
		if u, _ := url.Parse(e.URL); e.Scheme == "iscsi" {
			address = u.Host
		}
	}
	conn, err := net.Dial("tcp", address)
	testbed.Must(tb, err)
	testbed.Must(tb, conn.SetDeadline(time.Now().Add(testbed.Patience)))
	tb.Cleanup(func() { conn.Close() })
	return &host{TB: tb, conn: conn}
}

// logIn opens a session with a volume. Hosts with the same port number are the same initiator port.
func logIn(tb testing.TB, server *millrace.Server, volume string, port uint64, keys ...string) *host {
	tb.Helper()
	h := dial(tb, server)
	if status := h.login(port, append(keys, "InitiatorName=iqn.2027-01.example:host", "TargetName="+iqnPrefix+volume)...); status != 0 {
		tb.Fatal(status)
	}
	return h
}

func (h *host) login(port uint64, keys ...string) iscsi.LoginStatus {
	request := h.request(iscsi.OpLogin|iscsi.Immediate, iscsi.FlagTransit|iscsi.StageOperational<<2|iscsi.StageFullFeature)
	request.SetLUN(port << 16)
	h.send(request, []byte(strings.Join(keys, "\x00")+"\x00"))
	response, _ := h.expect(iscsi.OpLoginResponse)
	return response.LoginStatus()
}

func (h *host) request(opcode, flags uint8) *iscsi.Header {
	var header iscsi.Header
	h.tag++
	header.Reset(opcode, flags, h.tag)
	header.SetLUN(uint64(scsi.LUNOf(h.lun)))
	if header.Set(iscsi.CmdSN, h.cmdSN); !header.IsImmediate() {
		h.cmdSN++
	}
	return &header
}

func frame(header *iscsi.Header, data []byte) []byte {
	be.PutUint32(header[4:], uint32(len(data)))
	return append(append(header[:], data...), make([]byte, -len(data)&3)...)
}

func (h *host) send(header *iscsi.Header, data []byte) {
	h.Helper()
	_, err := h.conn.Write(frame(header, data))
	testbed.Must(h, err)
}

func (h *host) receive() (*iscsi.Header, []byte) {
	h.Helper()
	var header iscsi.Header
	_, err := io.ReadFull(h.conn, header[:])
	testbed.Must(h, err)
	data := make([]byte, (header.DataLength()+3)&^3)
	_, err = io.ReadFull(h.conn, data)
	testbed.Must(h, err)
	return &header, data[:header.DataLength()]
}

func (h *host) expect(opcode uint8) (*iscsi.Header, []byte) {
	h.Helper()
	header, data := h.receive()
	if header.Opcode() != opcode {
		h.Fatalf("got opcode %#x, want %#x", header.Opcode(), opcode)
	}
	return header, data
}

// expectHangUp fails if the connection brings more, or stays.
func (h *host) expectHangUp() {
	h.Helper()
	if _, err := h.conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		h.Fatal("the connection goes on")
	}
}

func (h *host) command(cdb scsi.CDB, flags uint8, expected int) *iscsi.Header {
	request := h.request(iscsi.OpCommand, iscsi.FlagFinal|flags)
	*request.CDB() = cdb
	request.Set(iscsi.Expected, uint32(expected))
	return request
}

func (h *host) sendData(r2t *iscsi.Header, data []byte) {
	out := *r2t
	out[0] = iscsi.OpDataOut
	out.Set(iscsi.DataSN, 0)
	h.send(&out, data[r2t.Get(iscsi.Offset):][:r2t.Get(iscsi.Desired)])
}

// finish answers R2Ts from out, and gathers data, until a status comes.
func (h *host) finish(out []byte) (status *iscsi.Header, result scsi.Result, in []byte) {
	h.Helper()
	for {
		switch header, data := h.receive(); header.Opcode() {
		case iscsi.OpR2T:
			h.sendData(header, out)
		case iscsi.OpDataIn:
			if in = append(in, data...); header.Has(iscsi.FlagStatus) {
				return header, scsi.Good, in
			}
		case iscsi.OpResponse:
			return header, scsi.ParseResult(header[3], data[min(2, len(data)):]), in
		default:
			h.Fatalf("unexpected opcode %#x", header.Opcode())
		}
	}
}

// get runs a command that may return data, and checks its result.
func (h *host) get(want scsi.Result, cdb scsi.CDB, room int) []byte {
	h.Helper()
	h.send(h.command(cdb, iscsi.FlagRead, room), nil)
	_, result, data := h.finish(nil)
	if result != want {
		h.Fatalf("% x: got %v, want %v", cdb, result, want)
	}
	return data
}

// put runs a command that takes data, and checks its result.
func (h *host) put(want scsi.Result, cdb scsi.CDB, data []byte) {
	h.Helper()
	h.send(h.command(cdb, iscsi.FlagWrite, len(data)), nil)
	if _, result, _ := h.finish(data); result != want {
		h.Fatalf("% x: got %v, want %v", cdb, result, want)
	}
}

func read(first, count int) scsi.CDB {
	return scsi.Block16(scsi.OpRead16, 0, uint64(first), uint32(count))
}
func write(first, count int) scsi.CDB {
	return scsi.Block16(scsi.OpWrite16, 0, uint64(first), uint32(count))
}

func (h *host) expectBlocks(first int, want []byte) {
	h.Helper()
	if got := h.get(scsi.Good, read(first, len(want)/512), len(want)); string(got) != string(want) {
		h.Fatalf("the blocks from %d hold other data", first)
	}
}

// sync returns once the target has handled everything sent so far.
func (h *host) sync() {
	h.Helper()
	h.send(h.request(iscsi.OpNopOut|iscsi.Immediate, iscsi.FlagFinal), []byte("ping"))
	if _, echo := h.expect(iscsi.OpNopIn); string(echo) != "ping" {
		h.Fatalf("the echo is %q", echo)
	}
}

// slowVolume holds its first write back until it is let go.
type slowVolume struct {
	data             []byte
	first            chan struct{}
	entered, release chan struct{}
}

func newSlowVolume() *slowVolume {
	v := &slowVolume{make([]byte, 1<<20), make(chan struct{}, 1), make(chan struct{}), make(chan struct{})}
	v.first <- struct{}{}
	return v
}

func (v *slowVolume) Size() int64  { return int64(len(v.data)) }
func (v *slowVolume) Flush() error { return nil }

func (v *slowVolume) ReadAt(p []byte, offset int64) (int, error) {
	return copy(p, v.data[offset:]), nil
}

func (v *slowVolume) WriteAt(p []byte, offset int64) (int, error) {
	select {
	case <-v.first:
		close(v.entered)
		<-v.release
	default:
	}
	return copy(v.data[offset:], p), nil
}
