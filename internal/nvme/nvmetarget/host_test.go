package nvmetarget_test

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"net/url"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
	"github.com/millrace-storage/millrace/internal/testbed"
)

const subsystem = "nqn.2027-01.local.millrace:test:disk"

var le = binary.LittleEndian

func serve(tb testing.TB, config millrace.Config, v millrace.Volume) (*millrace.Server, string) {
	v.Name, config.Protocols = "disk", []string{"nvme"}
	config.Volumes = []millrace.Volume{v}
	server := testbed.Serve(tb, config)
	u, err := url.Parse(server.URL("nvme+tcp", "disk"))
	testbed.Must(tb, err)
	return server, u.Host
}

// rawQueue speaks NVMe/TCP a PDU at a time, with data digests, and sends whatever a test tells it to.
type rawQueue struct {
	tb     testing.TB
	conn   *net.TCPConn
	lastID uint16
	data   []byte // of the last C2HData
}

func dial(tb testing.TB, address string) *rawQueue {
	conn, err := net.Dial("tcp", address)
	testbed.Must(tb, err)
	q := &rawQueue{tb: tb, conn: conn.(*net.TCPConn)}
	tb.Cleanup(func() { _, _ = q.conn.SetLinger(0), conn.Close() })
	testbed.Must(tb, conn.SetDeadline(time.Now().Add(testbed.Patience)))
	hello := make([]byte, 120)
	hello[3] = nvmetcp.DataDigest
	q.write(pdu(nvmetcp.ICReq, hello, nil))
	q.read()
	return q
}

func pdu(kind uint8, header, data []byte) []byte {
	p := append([]byte{kind, 0, uint8(8 + len(header)), 0, 0, 0, 0, 0}, header...)
	if len(data) > 0 {
		p[1], p[3] = nvmetcp.DataDigest, p[2]
		p = le.AppendUint32(append(p, data...), crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	}
	le.PutUint32(p[4:], uint32(len(p)))
	return p
}

func (q *rawQueue) write(p []byte) {
	_, err := q.conn.Write(p)
	testbed.Must(q.tb, err)
}

func (q *rawQueue) read() []byte {
	q.tb.Helper()
	p := make([]byte, 8)
	_, err := io.ReadFull(q.conn, p)
	testbed.Must(q.tb, err)
	p = append(p, make([]byte, le.Uint32(p[4:])-8)...)
	_, err = io.ReadFull(q.conn, p[8:])
	testbed.Must(q.tb, err)
	return p
}

// capsule carries data, or else names length bytes for the transport to move.
func (q *rawQueue) capsule(c nvme.Command, data []byte, length int) []byte {
	q.lastID++
	if c.SetID(q.lastID); data != nil {
		c.SetSGL(nvme.SGL{Type: nvme.SGLInCapsule, Length: uint32(len(data))})
	} else if c.SGL().Type == 0 {
		c.SetSGL(nvme.SGL{Type: nvme.SGLTransport, Length: uint32(length)})
	}
	return pdu(nvmetcp.CapsuleCmd, c[:], data)
}

func (q *rawQueue) completion() nvme.Completion {
	q.tb.Helper()
	p := q.read()
	if p[0] == nvmetcp.C2HData {
		q.data = p[p[3] : len(p)-4]
		p = q.read()
	}
	if p[0] != nvmetcp.CapsuleResp {
		q.tb.Fatalf("got a PDU of type %d", p[0])
	}
	return nvme.DecodeCompletion(p[8:])
}

func (q *rawQueue) expect(want nvme.Status) nvme.Completion {
	q.tb.Helper()
	c := q.completion()
	if c.Status.Code() != want {
		q.tb.Fatalf("command %d: got %v, want %v", c.ID, c.Status, want)
	}
	return c
}

func (q *rawQueue) run(want nvme.Status, c nvme.Command, data []byte, length int) uint64 {
	q.tb.Helper()
	q.write(q.capsule(c, data, length))
	return q.expect(want).Result
}

func (q *rawQueue) expectHangUp() {
	q.tb.Helper()
	if _, err := io.Copy(io.Discard, q.conn); err != nil && err.(net.Error).Timeout() { //nolint:errorlint // straight from the socket
		q.tb.Fatal("the connection survived")
	}
}

// command has its dwords from the tenth on.
func command(opcode uint8, namespace uint32, dwords ...uint32) nvme.Command {
	c := nvme.NewCommand(opcode, namespace)
	for i, dword := range dwords {
		c.SetDword(10+i, dword)
	}
	return c
}

func blocks(opcode uint8, first, count uint64) nvme.Command {
	c := nvme.NewCommand(opcode, 1)
	c.SetBlocks(first, count, 0)
	return c
}

func (q *rawQueue) connect(want nvme.Status, host byte, controller, queue uint16, keepAlive uint32) uint16 {
	q.tb.Helper()
	data := nvme.ConnectData{HostID: [16]byte{host}, Controller: controller}
	copy(data.Subsystem[:], subsystem)
	copy(data.Host[:], "nqn.2027-01.example:host")
	return uint16(q.run(want, command(nvme.OpFabrics, nvme.FabricsConnect, uint32(queue)<<16, 31, keepAlive), nvme.Marshal(&data), 0))
}

func (q *rawQueue) configure(config uint32) {
	q.run(nvme.Success, command(nvme.OpFabrics, nvme.FabricsPropertySet, 0, nvme.PropertyConfiguration, config|nvme.ConfigEntrySizes), nil, 0)
}

// rawHost is an enabled controller with one I/O queue.
type rawHost struct {
	admin, io *rawQueue
	id        uint16
}

func attach(tb testing.TB, address string, host byte) rawHost {
	h := rawHost{admin: dial(tb, address), io: dial(tb, address)}
	h.id = h.admin.connect(nvme.Success, host, nvme.AnyController, 0, 0)
	h.admin.configure(nvme.ConfigEnable)
	h.io.connect(nvme.Success, host, h.id, 1, 0)
	return h
}
