package srptarget_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"net/url"
	"slices"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/srp"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/memory"
)

var be = binary.BigEndian

// host is an initiator that sends whatever a test says.
type host struct {
	*testing.T
	vector *engine.Vector
	route  engine.Route
}

func newHost(t *testing.T, disk millrace.Volume) *host {
	disk.Name = "disk"
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{disk}, Protocols: []string{"srp"}})
	u, err := url.Parse(server.URL("srp", "disk"))
	testbed.Must(t, err)
	e, err := engine.New(engine.Config{Vectors: 1})
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, e.Close(context.Background())) })
	return &host{t, e.Vectors()[0], engine.Route{Remote: netip.MustParseAddrPort(u.Host)}}
}

type channel struct {
	*host
	conn  *engine.Conn
	units chan []byte
}

func (c *channel) Received(m engine.Message) { c.units <- bytes.Clone(m.Data) }
func (c *channel) Closed(error)              { close(c.units) }

func login(flags uint8) srp.Login {
	return srp.Login{Flags: flags | srp.FlagImmediate, ImmediateOffset: srp.ImmediateOffset, Initiator: srp.PortID{15: 1}, Target: srp.PortOf("disk")}
}

func (h *host) dial(request []byte) (c *channel, err error) {
	c = &channel{host: h, units: make(chan []byte, 16)}
	c.conn, _, err = h.vector.Dial(h.Context(), h.route, engine.Options{
		PrivateData: request, ReadsIn: 1, SendDepth: 16, ReceiveDepth: 16, ReceiveSize: 256,
		Attach: func(*engine.Conn) engine.Handler { return c },
	})
	return c, err
}

func (h *host) logIn(flags uint8) *channel {
	c, err := h.dial(srp.Marshal(login(flags)))
	testbed.Must(h, err)
	return c
}

func (c *channel) send(unit []byte) {
	c.vector.Call(func() { c.conn.Send(nil, rdma.Local{Bytes: unit}, nil) })
}

// next returns the next response, or nil at the end of the connection.
func (c *channel) next() *srp.Response {
	c.Helper()
	select {
	case unit, open := <-c.units:
		if open {
			var r srp.Response
			testbed.Must(c, r.Parse(unit))
			return &r
		}
	case <-time.After(testbed.Patience):
		c.Fatal("no answer")
	}
	return nil
}

func (c *channel) run(want scsi.Result, unit []byte) *srp.Response {
	c.Helper()
	c.send(unit)
	r := c.next()
	if r == nil || r.Tag != srp.Tag(unit) || scsi.ParseResult(r.Status, r.Sense) != want {
		c.Fatalf("got %+v, want %v", r, want)
	}
	return r
}

// scattered returns a command on the first blocks, whose table lists each piece.
func (c *channel) scattered(opcode uint8, pieces ...[]byte) []byte {
	total := len(slices.Concat(pieces...))
	unit := (&srp.Command{CDB: scsi.Block16(opcode, 0, 0, uint32(total/512))}).Append(nil)
	if unit[5], unit[7] = 0x02, uint8(len(pieces)); opcode == scsi.OpWrite16 {
		unit[5], unit[6], unit[7] = 0x20, unit[7], 0
	}
	unit = be.AppendUint32(be.AppendUint32(append(unit, make([]byte, 12)...), uint32(16*len(pieces))), uint32(total))
	for _, piece := range pieces {
		var lease engine.Lease
		c.vector.Call(func() { c.conn.Lease(&lease, piece, rdma.RemoteRead|rdma.RemoteWrite, nil) })
		unit = be.AppendUint32(be.AppendUint32(be.AppendUint64(unit, lease.Remote.Address), lease.Remote.Key), lease.Remote.Length)
	}
	return unit
}

func (c *channel) expectBlocks(want []byte) {
	c.Helper()
	got := bytes.Repeat([]byte{0xee}, len(want))
	if c.run(scsi.Good, c.scattered(scsi.OpRead16, got[:1], got[1:300], got[300:])); !bytes.Equal(got, want) {
		c.Fatal("the disk holds other data")
	}
}

func immediateWrite(tag uint64, data []byte) []byte {
	command := srp.Command{Tag: tag, CDB: scsi.Block16(scsi.OpWrite16, 0, 0, uint32(len(data)/512)), Outbound: true, Immediate: data}
	return append(command.Append(nil), data...)
}

func TestIndirectDataWithMorePiecesThanReads(t *testing.T) {
	c, data := newHost(t, millrace.Volume{Source: "mem:1M"}).logIn(0), testbed.Bytes(1, 64<<10)
	c.run(scsi.Good, c.scattered(scsi.OpWrite16, slices.Collect(slices.Chunk(data, 300))...))
	c.expectBlocks(data)
}

func TestBadUnitsWriteNothing(t *testing.T) {
	h, data := newHost(t, millrace.Volume{Source: "mem:1M"}), testbed.Bytes(2, 1024)
	c := h.logIn(0)
	partial := c.scattered(scsi.OpWrite16, data[:512], data[512:])
	partial[6] = 1 // the rest of the table would have to be fetched
	c.run(scsi.InvalidCommandUnit, partial)
	for _, unit := range [][]byte{{1}, {0x7f, 47: 0}, {srp.TypeFunction, 20: 0}, immediateWrite(1, data)[:1000]} {
		c = h.logIn(0)
		if c.send(unit); c.next() != nil {
			t.Errorf("%.20x was answered", unit)
		}
	}
	h.logIn(0).expectBlocks(make([]byte, 1024))
}

func TestBadLoginsAreRejectedWithTheirReason(t *testing.T) {
	h, long, stranger := newHost(t, millrace.Volume{Source: "mem:1M"}), login(0), login(0)
	long.MaxRequest, stranger.Target = 1<<20, srp.PortOf("other")
	for want, request := range map[srp.Reason][]byte{
		srp.ReasonUnspecified: {1, 2}, srp.ReasonRequestTooLong: srp.Marshal(long), srp.ReasonNoSuchPort: srp.Marshal(stranger),
	} {
		_, err := h.dial(request)
		refusal, ok := errors.AsType[*rdma.RejectedError](err)
		if !ok {
			t.Fatalf("got %v, want %v", err, want)
		}
		if reject, err := srp.Unmarshal[srp.Reject](refusal.PrivateData); err != nil || reject.Reason != want {
			t.Errorf("got %v (%v), want %v", reject.Reason, err, want)
		}
	}
}

func TestASingleChannelLoginReplacesTheOthers(t *testing.T) {
	h := newHost(t, millrace.Volume{Source: "mem:1M"})
	first, second := h.logIn(0), h.logIn(srp.FlagMultiChannel)
	first.expectBlocks(make([]byte, 512))
	if h.logIn(0).expectBlocks(make([]byte, 512)); first.next() != nil || second.next() != nil {
		t.Error("an old channel goes on")
	}
}

// gatedVolume holds writes back until its gate is closed.
type gatedVolume struct {
	volume.Volume
	gate chan struct{}
}

func (v gatedVolume) WriteAt(p []byte, offset int64) (int, error) {
	<-v.gate
	return v.Volume.WriteAt(p, offset)
}

func TestAResetAbortsOnEveryChannelAndReturnsTheCredits(t *testing.T) {
	const resetUnit, testTag = 8, 3
	inner, err := memory.New(1 << 20)
	testbed.Must(t, err)
	v := gatedVolume{inner, make(chan struct{})}
	h, ready := newHost(t, millrace.Volume{Backend: v}), (&srp.Command{Tag: testTag}).Append(nil)
	first, second := h.logIn(0), h.logIn(srp.FlagMultiChannel)
	second.send(immediateWrite(1, testbed.Bytes(3, 512)))
	second.run(scsi.Good, ready)

	// Functions reach a channel in order, so once the second is answered there, the first has been there too.
	first.send([]byte{srp.TypeFunction, 15: 9, 30: resetUnit, 47: 0})
	first.run(scsi.Good, []byte{srp.TypeFunction, 15: 10, 30: 1, 39: 77, 47: 0})
	close(v.gate)
	if r := first.next(); r.Tag != 9 || !r.HasCode || r.Code != 0 {
		t.Fatalf("the reset's answer is %+v", r)
	}
	if r := second.run(scsi.UnitWasReset, ready); r.Credits != 2 {
		t.Errorf("%d credits came back for two commands", r.Credits)
	}
}
