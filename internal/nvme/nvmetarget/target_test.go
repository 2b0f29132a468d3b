package nvmetarget_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume/memory"
)

var (
	inMemory = millrace.Volume{Source: "mem:4M"}
	zeros    = make([]byte, 512)
	ones     = bytes.Repeat([]byte{1}, 512)
)

const lastBlock = 4<<20/512 - 1

func (q *rawQueue) expectBlock(block uint64, want []byte) {
	q.tb.Helper()
	if q.run(nvme.Success, blocks(nvme.OpRead, block, 1), nil, 512); !bytes.Equal(q.data, want) {
		q.tb.Fatalf("block %d starts with %x", block, q.data[:8])
	}
}

func TestBadCommandsGetTheirStatusAndWriteNothing(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	q := attach(t, address, 1).io
	keyed, ranges := blocks(nvme.OpWrite, 0, 1), make([]byte, 32)
	keyed.SetSGL(nvme.SGL{Type: nvme.SGLKeyed, Length: 512})
	nvme.PutRange(ranges, 1, 1)
	nvme.PutRange(ranges[16:], lastBlock, 2)
	q.run(nvme.Success, blocks(nvme.OpWrite, 1, 1), ones, 0)

	q.run(nvme.OutOfRange, blocks(nvme.OpWrite, lastBlock, 2), slices.Concat(ones, ones), 0)
	q.run(nvme.OutOfRange, blocks(nvme.OpWrite, 1<<64-1, 1), ones, 0)
	q.run(nvme.OutOfRange, blocks(nvme.OpWrite, 1<<55, 1), ones, 0) // in bytes, that wraps to zero
	q.run(nvme.OutOfRange, command(nvme.OpDatasetManagement, 1, 1, nvme.BitDSMDeallocate), ranges, 0)
	q.run(nvme.InvalidField, blocks(nvme.OpWrite, 0, 2049), nil, 2049*512)
	q.run(nvme.InvalidDataLength, blocks(nvme.OpWrite, 0, 2), ones, 0)
	q.run(nvme.InvalidDataLength, blocks(nvme.OpRead, 0, 1), nil, 1024)
	q.run(nvme.InvalidSGLType, keyed, nil, 0)
	q.run(nvme.InvalidNamespace, command(nvme.OpWrite, 2), ones, 0)
	q.run(nvme.InvalidNamespace, command(nvme.OpWrite, 0), ones, 0)
	q.run(nvme.InvalidOpcode, command(0x7e, 1), nil, 512)
	damaged := q.capsule(blocks(nvme.OpWrite, 0, 1), ones, 0)
	damaged[100]++
	q.write(damaged)
	q.expect(nvme.TransientError)

	q.expectBlock(0, zeros)
	q.expectBlock(1, ones)
	q.expectBlock(lastBlock, zeros)
}

func TestAReadOnlyVolumeRefusesEveryChange(t *testing.T) {
	_, address := serve(t, millrace.Config{}, millrace.Volume{Source: "mem:4M", ReadOnly: true})
	q := attach(t, address, 1).io
	q.run(nvme.WriteProtected, blocks(nvme.OpWrite, 0, 1), ones, 0)
	q.run(nvme.WriteProtected, blocks(nvme.OpWriteZeroes, 0, 1), nil, 0)
	q.run(nvme.WriteProtected, command(nvme.OpDatasetManagement, 1, 0, nvme.BitDSMDeallocate), make([]byte, 16), 0)
	q.expectBlock(0, zeros)
}

func TestAMalformedPDUEndsOnlyItsConnection(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	bystander := attach(t, address, 1).io
	write := blocks(nvme.OpWrite, 0, 17)
	for want, bad := range map[nvmetcp.Fault][]byte{
		nvmetcp.FaultField:    pdu(nvmetcp.H2CData, make([]byte, 16), ones),
		nvmetcp.FaultSequence: pdu(nvmetcp.ICReq, make([]byte, 120), nil),
		nvmetcp.FaultLimit:    pdu(nvmetcp.CapsuleCmd, write[:], bytes.Repeat(ones, 17))[:72],
	} {
		q := attach(t, address, 2).io
		q.write(bad)
		if p := q.read(); p[0] != nvmetcp.C2HTermReq || nvmetcp.Fault(le.Uint16(p[8:])) != want {
			t.Fatalf("got %x, want %v", p, want)
		}
		q.expectHangUp()
		bystander.expectBlock(0, zeros)
	}
}

func TestQueuesJoinOnlyTheirOwnHostsReadyController(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	admin, q := dial(t, address), dial(t, address)
	q.run(nvme.SequenceError, blocks(nvme.OpRead, 0, 1), nil, 512)
	id := admin.connect(nvme.Success, 1, nvme.AnyController, 0, 0)
	q.connect(nvme.SequenceError, 1, id, 1, 0)
	admin.configure(nvme.ConfigEnable)
	q.connect(nvme.ConnectInvalid, 2, id, 1, 0)
	q.connect(nvme.ConnectInvalid, 1, id+1, 1, 0)
	q.connect(nvme.Success, 1, id, 1, 0)
	dial(t, address).connect(nvme.SequenceError, 1, id, 1, 0)
}

func fused(opcode, half uint8) nvme.Command {
	c := blocks(opcode, 0, 1)
	c.SetFuse(half)
	return c
}

func (q *rawQueue) answerR2T(r2t, data []byte) {
	q.write(pdu(nvmetcp.H2CData, r2t[8:], data))
}

func TestFusedHalvesPairBySubmissionOrder(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	q := attach(t, address, 1).io
	compare, write := fused(nvme.OpCompare, nvme.FuseFirst), fused(nvme.OpWrite, nvme.FuseSecond)
	for _, c := range []struct {
		expected       []byte
		compare, write nvme.Status
		after          []byte
	}{{ones, nvme.CompareFailure, nvme.FusedFailed, zeros}, {zeros, nvme.Success, nvme.Success, ones}} {
		// The write's data is in its capsule, and the compare's comes after other commands have passed.
		q.write(slices.Concat(q.capsule(compare, nil, 512), q.capsule(write, ones, 0)))
		r2t := q.read()
		q.expectBlock(0, zeros)
		q.answerR2T(r2t, c.expected)
		q.expect(c.compare)
		q.expect(c.write)
		q.expectBlock(0, c.after)
	}
	q.run(nvme.FusedMissing, write, zeros, 0)
	q.write(slices.Concat(q.capsule(compare, ones, 0), q.capsule(command(nvme.OpFlush, 1), nil, 0)))
	q.expect(nvme.FusedMissing)
	q.expect(nvme.Success)
	q.expectBlock(0, ones)
}

func TestAnAbortedWriteDoesNotLand(t *testing.T) {
	_, address := serve(t, millrace.Config{Engine: millrace.Engine{Vectors: 1}}, inMemory)
	h := attach(t, address, 1)
	h.io.write(h.io.capsule(blocks(nvme.OpWrite, 0, 1), nil, 512))
	r2t := h.io.read()
	h.admin.run(nvme.Success, command(nvme.OpAbort, 0, 1|uint32(h.io.lastID)<<16), nil, 0)
	h.admin.run(nvme.Success, command(nvme.OpKeepAlive, 0), nil, 0) // the abort has reached its queue
	h.io.answerR2T(r2t, ones)
	h.io.expect(nvme.AbortRequested)
	h.io.expectBlock(0, zeros)
}

func TestAResetEndsTheIOQueues(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	h := attach(t, address, 1)
	h.admin.configure(0)
	h.io.expectHangUp()
	testbed.Eventually(t, "the controller is no longer ready", func() bool {
		return h.admin.run(nvme.Success, command(nvme.OpFabrics, nvme.FabricsPropertyGet, 0, nvme.PropertyStatus), nil, 0) == 0
	})
	h.admin.configure(nvme.ConfigEnable)
	q := dial(t, address)
	q.connect(nvme.Success, 1, h.id, 1, 0)
	q.expectBlock(0, zeros)
}

func TestAMissedKeepAliveEndsTheAssociation(t *testing.T) {
	t.Parallel()
	_, address := serve(t, millrace.Config{}, inMemory)
	h := attach(t, address, 1)
	h.admin.run(nvme.Success, command(nvme.OpSetFeatures, 0, nvme.FeatureKeepAlive, 100), nil, 0)
	h.admin.expectHangUp()
	h.io.expectHangUp()
}

func TestGrowingRaisesAnEvent(t *testing.T) {
	server, address := serve(t, millrace.Config{}, inMemory)
	h, device := attach(t, address, 1), testbed.Open(t, server.URL("nvme+rdma", "disk"))
	h.admin.run(nvme.Success, command(nvme.OpSetFeatures, 0, nvme.FeatureEvents, nvme.EventsNamespace), nil, 0)
	for _, size := range []int64{5 << 20, 6 << 20} {
		testbed.Must(t, server.Resize("disk", size))
		if event := h.admin.run(nvme.Success, command(nvme.OpAsyncEvent, 0), nil, 0); event != 0x040002 {
			t.Fatalf("event %#x", event)
		}
		if h.admin.run(nvme.Success, command(nvme.OpGetLogPage, 0, nvme.LogChangedNamespaces|1<<16), nil, 8); le.Uint64(h.admin.data) != 1 {
			t.Fatalf("changed namespaces: %x", h.admin.data)
		}
		h.io.expectBlock(uint64(size/512-1), zeros)
		testbed.Eventually(t, "our host sees the size", func() bool { return device.Size() == size })
	}
	if server.Resize("disk", 4<<20) == nil {
		t.Fatal("it shrank")
	}
}

func keys(current, other uint64) []byte { return le.AppendUint64(le.AppendUint64(nil, current), other) }

const persist = 3 << 30

func (h rawHost) register(key uint64, bits uint32) {
	h.io.run(nvme.Success, command(nvme.OpReservationRegister, 1, bits), keys(0, key), 0)
}

// reservationRights has, for each type, the rights of its holder, of another registrant and of a stranger.
var reservationRights = map[uint32][3]string{
	1: {"rw", "r-", "r-"}, 2: {"rw", "--", "--"}, 3: {"rw", "rw", "r-"}, 4: {"rw", "rw", "--"}, 5: {"rw", "rw", "r-"}, 6: {"rw", "rw", "--"},
}

func TestEachReservationTypeAdmitsWhomItShould(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	holder, registrant, stranger := attach(t, address, 1), attach(t, address, 2), attach(t, address, 3)
	holder.register(1, 0)
	registrant.register(2, 0)
	for kind, rights := range reservationRights {
		holder.io.run(nvme.Success, command(nvme.OpReservationAcquire, 1, kind<<8), keys(1, 0), 0)
		for i, h := range []rawHost{holder, registrant, stranger} {
			outcome := map[bool]nvme.Status{true: nvme.ReservationConflict}
			h.io.run(outcome[rights[i][0] == '-'], blocks(nvme.OpRead, 0, 1), nil, 512)
			h.io.run(outcome[rights[i][1] == '-'], blocks(nvme.OpWrite, 0, 1), ones, 0)
		}
		holder.io.run(nvme.Success, command(nvme.OpReservationRelease, 1, kind<<8), keys(1, 0)[:8], 0)
	}
}

func TestAPreemptedHostIsFencedAndTold(t *testing.T) {
	_, address := serve(t, millrace.Config{}, inMemory)
	victim, winner := attach(t, address, 1), attach(t, address, 2)
	victim.register(1, 0)
	winner.register(2, 0)
	victim.io.run(nvme.Success, command(nvme.OpReservationAcquire, 1, 1<<8), keys(1, 0), 0)
	victim.io.write(victim.io.capsule(blocks(nvme.OpWrite, 0, 1), nil, 512))
	r2t := victim.io.read()
	winner.io.run(nvme.Success, command(nvme.OpReservationAcquire, 1, 1<<8|2), keys(2, 1), 0)
	victim.io.answerR2T(r2t, ones)
	victim.io.expect(nvme.ReservationConflict)
	winner.io.expectBlock(0, zeros)
	victim.admin.run(nvme.Success, command(nvme.OpAsyncEvent, 0), nil, 0)
	if victim.admin.run(nvme.Success, command(nvme.OpGetLogPage, 0, nvme.LogReservation|15<<16), nil, 64); victim.admin.data[8] != 1 {
		t.Fatalf("notification: %x", victim.admin.data)
	}
}

// The identifier, the file's name and its text are stored formats.
func TestReservationsSurviveARestartOnlyIfAsked(t *testing.T) {
	const stored = `{"format":1,"registrants":[{"host":"nvme:01000000000000000000000000000000","key":72623859790382856}],` +
		`"type":1,"holder":"nvme:01000000000000000000000000000000","persistent":true}`
	for bits, afterwards := range map[uint32]nvme.Status{0: nvme.Success, persist: nvme.ReservationConflict} {
		config, file := millrace.Config{StateDir: t.TempDir()}, millrace.Volume{Source: testbed.SparseFile(t, "", 1<<20)}
		server, address := serve(t, config, file)
		h := attach(t, address, 1)
		h.register(0x0102030405060708, bits)
		h.io.run(nvme.Success, command(nvme.OpReservationAcquire, 1, 1<<8), keys(0x0102030405060708, 0), 0)
		if h.io.run(nvme.Success, command(nvme.OpReservationReport, 1, 31, 1), nil, 128); !bytes.Equal(h.io.data[72:80], keys(0x0102030405060708, 0)[:8]) {
			t.Fatalf("report: %x", h.io.data)
		}
		testbed.Must(t, server.Close(t.Context()))
		if text, _ := os.ReadFile(filepath.Join(config.StateDir, "reservations-1301062d-3964-5c22-b363-c5c275a65b25.json")); bits == persist && string(text) != stored {
			t.Fatalf("stored: %s", text)
		}
		_, address = serve(t, config, file)
		attach(t, address, 2).io.run(afterwards, blocks(nvme.OpWrite, 0, 1), ones, 0)
	}
}

var silent = millrace.Config{Logger: slog.New(slog.DiscardHandler)}

func expectBaseline(t *testing.T, server *millrace.Server) {
	testbed.Eventually(t, "the server holds nothing", func() bool {
		return !slices.ContainsFunc(server.Vectors(), func(v millrace.VectorStats) bool { return v.Connections+v.BufferBytes > 0 })
	})
}

func seedCommands() (commands []nvme.Command) {
	for _, opcode := range []uint8{0, 1, 2, 5, 6, 8, 9, 0xa, 0xc, 0xd, 0xe, 0x11, 0x15, 0x18, 0x7f, 0xc0} {
		commands = append(commands, command(opcode, 1, 1, 1))
	}
	return append(commands, fused(nvme.OpCompare, nvme.FuseFirst), fused(nvme.OpWrite, nvme.FuseSecond))
}

// FuzzTCP sends any bytes to a connected admin or I/O queue.
func FuzzTCP(f *testing.F) {
	var seeder rawQueue
	for _, c := range seedCommands() {
		f.Add(true, seeder.capsule(c, nil, 4096))
		f.Add(false, slices.Concat(seeder.capsule(c, nil, 512), seeder.capsule(c, nil, 0)))
	}
	server, address := serve(f, silent, inMemory)
	f.Fuzz(func(t *testing.T, admin bool, input []byte) {
		h := attach(t, address, 1)
		q := map[bool]*rawQueue{true: h.admin, false: h.io}[admin]
		_, _ = q.conn.Write(input) // the server may hang up first
		_ = q.conn.CloseWrite()
		q.expectHangUp()
		_, _ = h.admin.conn.SetLinger(0), h.admin.conn.Close()
		expectBaseline(t, server)
	})
}

type ignorer struct{}

func (ignorer) Received(engine.Message) {}
func (ignorer) Closed(error)            {}

// FuzzRDMA connects with any private data, and sends any capsule.
func FuzzRDMA(f *testing.F) {
	for _, c := range seedCommands() {
		c.SetSGL(nvme.SGL{Type: nvme.SGLKeyed, Length: 1024, Key: 7})
		f.Add(nvme.Marshal(nvme.RDMARequest{SendSize: 31}), c[:])
	}
	server, address := serve(f, silent, inMemory)
	client, err := engine.New(engine.Config{Vectors: 1})
	testbed.Must(f, err)
	f.Cleanup(func() { _ = client.Close(context.Background()) })
	f.Fuzz(func(t *testing.T, privateData, capsule []byte) {
		conn, _, err := client.Vectors()[0].Dial(t.Context(), engine.Route{Remote: netip.MustParseAddrPort(address)}, engine.Options{
			PrivateData: privateData, ReadsIn: 1, SendDepth: 4, ReceiveDepth: 4, ReceiveSize: 64,
			Attach: func(*engine.Conn) engine.Handler { return ignorer{} },
		})
		if err == nil {
			conn.Vector.Call(func() {
				conn.Send(nil, rdma.Local{Bytes: capsule}, engine.CompleterFunc(func(error) { conn.Close(engine.ErrFinished) }))
			})
			<-conn.Gone()
		}
		expectBaseline(t, server)
	})
}

// A large read hands the volume's own pages to the kernel. They are still in the socket when writes come.
func TestAWriteDoesNotChangeAReadThatIsUnderWay(t *testing.T) {
	const size = 64 << 10
	for name, change := range map[string]func(*millrace.Device) error{
		"write":   func(d *millrace.Device) error { _, err := d.WriteAt(ones, 4096+512); return err },
		"discard": func(d *millrace.Device) error { return d.Discard(t.Context(), 4096+512, 512) },
	} {
		t.Run(name, func(t *testing.T) {
			ram, err := memory.New(4 << 20)
			testbed.Must(t, err)
			t.Cleanup(func() { _ = ram.Close() })
			before := testbed.Bytes(1, size)
			_, err = ram.WriteAt(before, 0)
			testbed.Must(t, err)
			server, address := serve(t, millrace.Config{}, millrace.Volume{Backend: ram})
			q, writer := attach(t, address, 1).io, testbed.Open(t, server.URL("nvme+rdma", "disk"))
			q.write(q.capsule(blocks(nvme.OpRead, 0, size/512), nil, size))
			header := make([]byte, 24)
			_, err = io.ReadFull(q.conn, header)
			testbed.Must(t, errors.Join(err, change(writer)))

			got, now := make([]byte, size), make([]byte, size)
			_, err = io.ReadFull(q.conn, got)
			testbed.Must(t, err)
			_, err = writer.ReadAt(now, 0)
			testbed.Must(t, err)
			if !bytes.Equal(got, before) || bytes.Equal(now, before) || !bytes.Equal(now[:4608], before[:4608]) || !bytes.Equal(now[5120:], before[5120:]) {
				t.Fatal("the read changed, or the volume did not change in exactly that block")
			}
		})
	}
}
