package scsihost_test

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi/iscsihost"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
	"github.com/millrace-storage/millrace/internal/srp/srphost"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/memory"
)

var (
	be      = binary.BigEndian
	schemes = []string{"iscsi", "iser", "srp"}
)

// dial logs in to the volume named disk, from the initiator port that a nonce makes.
func dial(ctx context.Context, e *engine.Engine, scheme string, route engine.Route, nonce [16]byte) (*scsihost.Conn, error) {
	newDriver, name := iscsihost.NewDriver, "iqn.2027-01.local.millrace:test:disk"
	if scheme == "srp" {
		newDriver, name = srphost.NewDriver, "disk"
	}
	driver, err := newDriver(initiator.Target{Scheme: scheme, Engine: e, Name: name})
	if err != nil {
		return nil, err
	}
	c, realm := scsihost.NewConn(0, func(error) {}), e.NewRealm(rdma.RemoteRead|rdma.RemoteWrite)
	defer realm.Release()
	return c, driver.(*scsihost.Driver).Binding.Dial(ctx, c, scsihost.Login{Vector: e.Vectors()[0], Route: route, Realm: realm, Nonce: nonce})
}

// host sends commands that our driver never would.
type host struct {
	*testing.T
	conn *scsihost.Conn
}

func logIn(t *testing.T, server *millrace.Server, scheme string, nonce [16]byte) host {
	c, err := dial(t.Context(), testbed.NewEngine(t), scheme, testbed.RouteTo(t, server.URL(scheme, "disk")), nonce)
	testbed.Must(t, err)
	return host{t, c}
}

func (h host) run(want scsi.Result, cdb scsi.CDB, data []byte, outbound bool) []byte {
	h.Helper()
	ctx, cancel := context.WithTimeout(h.Context(), testbed.Patience)
	defer cancel()
	result, moved, err := h.conn.Exec(ctx, cdb, data, outbound)
	if err != nil || result != want {
		h.Fatalf("% x: got %v (%v), want %v", cdb, result, err, want)
	}
	return data[:moved]
}

func (h host) may(rights string) {
	h.Helper()
	outcome := map[bool]scsi.Result{false: scsi.Good, true: scsi.ReservationConflict}
	h.run(outcome[rights[0] == '-'], scsi.Block16(scsi.OpRead16, 0, 0, 1), make([]byte, 512), false)
	h.run(outcome[rights[1] == '-'], scsi.Block16(scsi.OpWrite16, 0, 0, 1), make([]byte, 512), true)
}

const register, reserve, release = 0, 1, 2

func (h host) persistentOut(action, kind uint8, key, newKey uint64, flags uint8) {
	h.Helper()
	list := append(be.AppendUint64(be.AppendUint64(nil, key), newKey), 0, 0, 0, 0, flags, 0, 0, 0)
	h.run(scsi.Good, scsi.CDB{scsi.OpPersistentOut, action, kind, 8: 24}, list, true)
}

// onEveryTransport serves a new volume for each, and logs three hosts in.
func onEveryTransport(t *testing.T, test func(t *testing.T, server *millrace.Server, hosts [3]host)) {
	for _, scheme := range schemes {
		t.Run(scheme, func(t *testing.T) {
			ram, err := memory.New(4 << 20)
			testbed.Must(t, err)
			t.Cleanup(func() { _ = ram.Close() })
			server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Name: "disk", Backend: zvol{ram, ram}}}})
			var hosts [3]host
			for i := range hosts {
				hosts[i] = logIn(t, server, scheme, [16]byte{7: byte(i), 15: 1})
			}
			test(t, server, hosts)
		})
	}
}

type zvol struct {
	volume.Volume
	volume.Grower
}

func (zvol) Geometry() volume.Geometry {
	return volume.Geometry{PhysicalBlockSize: 16 << 10, OptimalIOSize: 128 << 10}
}

func TestBlockLimitsAreStatedAndKept(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, _ *millrace.Server, hosts [3]host) {
		page := hosts[0].run(scsi.Good, scsi.CDB{scsi.OpInquiry, 1, scsi.PageBlockLimits, 0, 64}, make([]byte, 64), false)
		granularity, most, optimal := be.Uint16(page[6:]), be.Uint32(page[8:]), be.Uint32(page[12:])
		if granularity != 32 || most != 2048 || optimal != 256 {
			t.Errorf("a granularity of %d blocks, at most %d, and at best %d", granularity, most, optimal)
		}
		hosts[0].run(scsi.Good, scsi.Block16(scsi.OpRead16, 0, 0, most), make([]byte, 512*most), false)
		hosts[0].run(scsi.InvalidField, scsi.Block16(scsi.OpRead16, 0, 0, most+1), make([]byte, 512*(most+1)), false)
	})
}

func TestGrowthIsAUnitAttentionForEveryHost(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, server *millrace.Server, hosts [3]host) {
		testbed.Must(t, server.Resize("disk", 8<<20))
		for _, h := range hosts {
			h.run(scsi.CapacityChanged, scsi.CDB{scsi.OpTestUnitReady}, nil, false)
			h.run(scsi.Good, scsi.CDB{scsi.OpTestUnitReady}, nil, false)
		}
	})
}

func TestReserve6KeepsOthersOutUntilItIsReleased(t *testing.T) {
	onEveryTransport(t, func(_ *testing.T, _ *millrace.Server, hosts [3]host) {
		holder, other := hosts[0], hosts[1]
		holder.run(scsi.Good, scsi.CDB{scsi.OpReserve6}, nil, false)
		other.run(scsi.ReservationConflict, scsi.CDB{scsi.OpReserve6}, nil, false)
		other.run(scsi.Good, scsi.CDB{scsi.OpRelease6}, nil, false) // which releases nothing
		holder.may("rw")
		other.may("--")
		holder.run(scsi.Good, scsi.CDB{scsi.OpRelease6}, nil, false)
		other.may("rw")
	})
}

// Each type gives the rights of its holder, of another registrant and of a stranger.
func TestEachPersistentReservationAdmitsWhomItShould(t *testing.T) {
	const key = 0x0102030405060708
	for kind, rights := range map[uint8][3]string{
		1: {"rw", "r-", "r-"}, 3: {"rw", "--", "--"}, 5: {"rw", "rw", "r-"}, 6: {"rw", "rw", "--"}, 7: {"rw", "rw", "r-"}, 8: {"rw", "rw", "--"},
	} {
		onEveryTransport(t, func(t *testing.T, server *millrace.Server, hosts [3]host) {
			hosts[0].persistentOut(register, 0, 0, key, 0)
			hosts[1].persistentOut(register, 0, 0, 9, 0)
			hosts[0].persistentOut(reserve, kind, key, 0, 0)
			for i, h := range hosts {
				h.may(rights[i])
			}
			keys := hosts[2].run(scsi.Good, scsi.CDB{scsi.OpPersistentIn, 8: 255}, make([]byte, 255), false)
			if got := hex.EncodeToString(keys[8:]); got != "0102030405060708"+"0000000000000009" {
				t.Errorf("the keys are %s", got)
			}
			// RNBD cannot register, and so is always a stranger.
			stranger, outcome := testbed.Open(t, server.URL("rnbd", "disk")), map[bool]error{true: millrace.ErrReserved}
			_, readErr := stranger.ReadAt(make([]byte, 512), 0)
			_, writeErr := stranger.WriteAt(make([]byte, 512), 0)
			if !errors.Is(readErr, outcome[rights[2][0] == '-']) || !errors.Is(writeErr, millrace.ErrReserved) {
				t.Errorf("type %d over RNBD: %v and %v", kind, readErr, writeErr)
			}
			hosts[0].persistentOut(release, kind, key, 0, 0)
			hosts[2].may("rw")
		})
	}
}

// The state folder keeps these names, so they must be the same in every release.
func TestStoredSRPRegistrantsNeverChange(t *testing.T) {
	const persist = 1
	config := millrace.Config{Volumes: []millrace.Volume{{Name: "disk", Source: testbed.SparseFile(t, "", 1<<20)}}, StateDir: t.TempDir()}
	server := testbed.Serve(t, config)
	for want, port := range map[string][16]byte{
		"srp:ab0000000000000100000000000000cd":           {0xab, 7: 1, 15: 0xcd},
		"srp:ab000000000000010000000000000000@127.0.0.1": {0xab, 7: 1}, // as from Linux on iWARP, which has no GUID
	} {
		logIn(t, server, "srp", port).persistentOut(register, 0, 0, 7, persist)
		stored, err := os.ReadFile(filepath.Join(config.StateDir, "reservations-1301062d-3964-5c22-b363-c5c275a65b25.json"))
		if err != nil || !strings.Contains(string(stored), `{"host":"`+want+`","key":7}`) {
			t.Errorf("%s lacks %s: %v", stored, want, err)
		}
	}
}
