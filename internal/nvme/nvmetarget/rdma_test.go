package nvmetarget_test

import (
	"bytes"
	"encoding/hex"
	"slices"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/memory"
)

// rdmaQueue is rawQueue for NVMe/RDMA.
type rdmaQueue struct {
	*testing.T
	peer             *testbed.Peer
	lastID, answered uint16
}

// send exposes data to the target, unless it is to go in the capsule.
func (q *rdmaQueue) send(c nvme.Command, data []byte, inCapsule bool) {
	q.lastID++
	if c.SetID(q.lastID); inCapsule {
		c.SetSGL(nvme.SGL{Type: nvme.SGLInCapsule, Length: uint32(len(data))})
		q.peer.Send(slices.Concat(c[:], data))
		return
	}
	sgl := nvme.SGL{Type: nvme.SGLKeyed}
	if len(data) > 0 {
		remote := q.peer.Expose(data)
		sgl.Address, sgl.Key, sgl.Length = remote.Address, remote.Key, remote.Length
	}
	c.SetSGL(sgl)
	q.peer.Send(c[:])
}

func (q *rdmaQueue) expect(want nvme.Status) uint64 {
	q.Helper()
	c := nvme.DecodeCompletion(q.peer.Next(q))
	if c.Status.Code() != want {
		q.Fatalf("command %d: got %v, want %v", c.ID, c.Status, want)
	}
	q.answered = c.ID
	return c.Result
}

func (q *rdmaQueue) run(want nvme.Status, c nvme.Command, data []byte) []byte {
	q.Helper()
	q.send(c, data, false)
	if q.expect(want); q.answered != q.lastID {
		q.Fatalf("command %d was answered before command %d", q.answered, q.lastID)
	}
	return data
}

// attachRDMA returns the queues of an enabled controller.
func attachRDMA(t *testing.T, server *millrace.Server, host byte) (admin, io *rdmaQueue) {
	e, controller := testbed.NewEngine(t), uint16(nvme.AnyController)
	connect := func(queue uint16) *rdmaQueue {
		request := nvme.RDMARequest{Queue: queue, SendSize: 31, ReceiveSize: 32, Controller: controller}
		peer, err := testbed.DialRDMA(t, e, testbed.RouteTo(t, server.URL("nvme+rdma", "disk")), nvme.Marshal(request))
		testbed.Must(t, err)
		q, data := &rdmaQueue{T: t, peer: peer}, nvme.ConnectData{HostID: [16]byte{host}, Controller: controller}
		copy(data.Subsystem[:], subsystem)
		copy(data.Host[:], "nqn.2027-01.example:host")
		q.send(command(nvme.OpFabrics, nvme.FabricsConnect, uint32(queue)<<16, 31), nvme.Marshal(&data), false)
		controller = uint16(q.expect(nvme.Success))
		return q
	}
	admin = connect(0)
	admin.run(nvme.Success, command(nvme.OpFabrics, nvme.FabricsPropertySet, 0, nvme.PropertyConfiguration, nvme.ConfigEnable|nvme.ConfigEntrySizes), nil)
	return admin, connect(1)
}

func TestFusedHalvesPairWhenOneNeedsAnRDMARead(t *testing.T) {
	for _, compareInCapsule := range []bool{false, true} {
		server, _ := serve(t, millrace.Config{}, inMemory)
		_, q := attachRDMA(t, server, 1)
		for _, c := range []struct {
			expected       []byte
			compare, write nvme.Status
			after          []byte
		}{{ones, nvme.CompareFailure, nvme.FusedFailed, zeros}, {zeros, nvme.Success, nvme.Success, ones}} {
			q.send(fused(nvme.OpCompare, nvme.FuseFirst), bytes.Clone(c.expected), compareInCapsule)
			q.send(fused(nvme.OpWrite, nvme.FuseSecond), bytes.Clone(ones), !compareInCapsule)
			q.expect(c.compare)
			q.expect(c.write)
			if !bytes.Equal(q.run(nvme.Success, blocks(nvme.OpRead, 0, 1), make([]byte, 512)), c.after) {
				t.Fatalf("after %v the block holds other data", c.compare)
			}
		}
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

// A host may repeat a write once the abort says that it is gone, or else once the write itself is answered.
func TestAnAbortOverRDMADoesNotDisownARunningWrite(t *testing.T) {
	const notAborted = 1
	v := gatedVolume{memory.NewNull(4 << 20), make(chan struct{})}
	open := sync.OnceFunc(func() { close(v.gate) })
	defer open()
	server, _ := serve(t, millrace.Config{}, millrace.Volume{Backend: v})
	admin, q := attachRDMA(t, server, 1)
	q.send(blocks(nvme.OpWrite, 0, 1), ones, true)
	write := q.lastID
	q.run(nvme.Success, blocks(nvme.OpRead, 64, 1), make([]byte, 512)) // so the write has started
	admin.send(command(nvme.OpAbort, 0, 1|uint32(write)<<16), nil, false)
	if admin.expect(nvme.Success)&notAborted == 0 {
		t.Error("a write that can still land counts as aborted")
	}
	q.run(nvme.Success, blocks(nvme.OpRead, 64, 1), make([]byte, 512))
	open()
	if c := nvme.DecodeCompletion(q.peer.Next(t)); c.ID != write {
		t.Errorf("got %+v", c)
	}
}

func TestEachReservationTypeAdmitsWhomItShouldOverRDMA(t *testing.T) {
	const key = 0x0102030405060708
	server, _ := serve(t, millrace.Config{}, inMemory)
	var hosts [3]*rdmaQueue
	for i := range hosts {
		_, hosts[i] = attachRDMA(t, server, byte(i+1))
	}
	holder := hosts[0]
	holder.run(nvme.Success, command(nvme.OpReservationRegister, 1), keys(0, key))
	hosts[1].run(nvme.Success, command(nvme.OpReservationRegister, 1), keys(0, 2))
	if report := holder.run(nvme.Success, command(nvme.OpReservationReport, 1, 31, 1), make([]byte, 128)); le.Uint64(report[72:]) != key {
		t.Errorf("report: %x", report)
	}
	for kind, rights := range reservationRights {
		holder.run(nvme.Success, command(nvme.OpReservationAcquire, 1, kind<<8), keys(key, 0))
		for i, h := range hosts {
			outcome := map[bool]nvme.Status{true: nvme.ReservationConflict}
			h.run(outcome[rights[i][0] == '-'], blocks(nvme.OpRead, 0, 1), make([]byte, 512))
			h.run(outcome[rights[i][1] == '-'], blocks(nvme.OpWrite, 0, 1), make([]byte, 512))
		}
		holder.run(nvme.Success, command(nvme.OpReservationRelease, 1, kind<<8), keys(key, 0)[:8])
	}
}

type zvol struct{ volume.Volume }

func (zvol) Geometry() volume.Geometry {
	return volume.Geometry{PhysicalBlockSize: 16 << 10, OptimalIOSize: 128 << 10}
}

func TestANamespaceStatesItsNGUIDAndSizesAndKeepsItsLimit(t *testing.T) {
	server, address := serve(t, millrace.Config{}, millrace.Volume{Backend: zvol{memory.NewNull(4 << 20)}})
	identify, tcp := command(nvme.OpIdentify, 1, nvme.IdentifyNamespace), attach(t, address, 1).admin
	tcp.run(nvme.Success, identify, nil, nvme.IdentifySize)
	admin, io := attachRDMA(t, server, 2)
	for _, page := range [][]byte{tcp.data, admin.run(nvme.Success, identify, make([]byte, nvme.IdentifySize))} {
		var ns nvme.Namespace
		testbed.Must(t, nvme.Unmarshal(page, &ns))
		if guid := hex.EncodeToString(ns.NGUID[:]); guid != "1301062d39645c22b363c5c275a65b25" || ns.NPWG != 31 || ns.NOWS != 255 {
			t.Errorf("NGUID %s, NPWG %d, NOWS %d", guid, ns.NPWG, ns.NOWS)
		}
	}
	io.run(nvme.Success, blocks(nvme.OpWrite, 0, 2048), make([]byte, 2048*512))
	io.run(nvme.InvalidField, blocks(nvme.OpWrite, 0, 2049), make([]byte, 2049*512))
}
