package iscsitarget_test

import (
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var testUnitReady scsi.CDB

func fileVolume(t *testing.T) millrace.Volume {
	path := filepath.Join(t.TempDir(), "disk.img")
	testbed.Must(t, os.WriteFile(path, make([]byte, 1<<20), 0o600))
	return millrace.Volume{Source: path}
}

func (h *host) vitalPage(code uint8) []byte {
	return h.get(scsi.Good, scsi.CDB{scsi.OpInquiry, 1, code, 0, 255}, 255)
}

// Hosts and the state folder keep these, so they must be the same in every release.
func TestStoredNamesNeverChange(t *testing.T) {
	state := t.TempDir()
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{fileVolume(t)}, StateDir: state, Protocols: []string{"srp", "iscsi"}})
	h := logIn(t, server, "disk", 0x800000000001)
	h.put(scsi.Good, persistentOut(0, 0), keys(0, 7, 1))
	files, _ := filepath.Glob(filepath.Join(state, "reservations-*"))
	stored, err := os.ReadFile(files[0])
	testbed.Must(t, err)
	for _, c := range [][2]string{
		{string(h.vitalPage(scsi.PageSerial)[4:]), "1301062d39645c22b363c5c275a65b25"},
		{hex.EncodeToString(scsi.Designator(h.vitalPage(scsi.PageIdentifiers))), "6024d52d39645c22b363c5c275a65b25"},
		{server.Endpoints()[0].Connect, "id_ext=ca6a16b935c451c3,ioc_guid=8b1fa0935d8b3ea0,initiator_ext=7a0efafd314155d6,"},
		{string(stored), `"host":"iscsi:iqn.2027-01.example:host,i,0x800000000001"`},
	} {
		if !strings.Contains(c[0], c[1]) {
			t.Errorf("%s lacks %s", c[0], c[1])
		}
	}
}

func TestBadCommandsGetTheirSenseAndWriteNothing(t *testing.T) {
	h := logIn(t, serve(t, memoryDisk), "disk", 1)
	const blocks = 8 << 20 / 512
	data := testbed.Bytes(1, 1024)
	h.get(scsi.InvalidOpcode, scsi.CDB{0xff}, 0)
	h.get(scsi.InvalidField, scsi.CDB{scsi.OpServiceIn16, 0x1f}, 0)
	h.get(scsi.InvalidField, read(0, 2049), 2049*512)
	h.put(scsi.OutOfRange, write(blocks-1, 2), data)
	h.put(scsi.OutOfRange, write(-1, 2), data)
	h.put(scsi.InvalidCommandUnit, write(0, 2), data[:700])
	h.get(scsi.InvalidCommandUnit, write(0, 2), 1024)
	h.put(scsi.InvalidField, scsi.Block16(scsi.OpWriteSame16, 0, 0, 0), data[:512])
	h.put(scsi.InvalidField, scsi.Block16(scsi.OpWriteSame16, 0, 0, 1), data)
	h.put(scsi.InvalidField, scsi.Block16(scsi.OpCompareAndWrite, 0, 0, 2), data)
	h.put(scsi.DataDiffers, scsi.Block16(scsi.OpCompareAndWrite, 0, 0, 1), data)
	h.expectBlocks(0, make([]byte, 1024))
	h.expectBlocks(blocks-1, make([]byte, 512))

	h.put(scsi.Good, write(0, 2), data)
	list := slices.Concat([]byte{0, 38, 0, 32, 7: 0}, []byte{11: 1, 15: 0}, []byte{0: 1, 11: 1, 15: 0})
	h.put(scsi.OutOfRange, scsi.CDB{scsi.OpUnmap, 8: 40}, list)
	h.expectBlocks(0, data)
}

func TestAReadOnlyDiskRefusesEveryChange(t *testing.T) {
	volume := fileVolume(t)
	volume.ReadOnly = true
	h := logIn(t, serve(t, volume), "disk", 1)
	for _, opcode := range []uint8{scsi.OpWrite16, scsi.OpWriteVerify16, scsi.OpOrWrite16, scsi.OpWriteSame16, scsi.OpCompareAndWrite} {
		h.put(scsi.WriteProtected, scsi.Block16(opcode, 0, 0, 1), make([]byte, 512))
	}
	h.put(scsi.WriteProtected, scsi.CDB{scsi.OpUnmap, 8: 24}, []byte{1: 22, 3: 16, 19: 1, 23: 0})
	h.copyBlocks(scsi.WriteProtected, h.name(), h.name(), 0, 8, 1)
}

func TestLUNsAndTheirAttentions(t *testing.T) {
	volume := memoryDisk
	volume.Disks = []millrace.Disk{{LUN: 5, Source: "mem:1M"}}
	server := serve(t, volume)
	h := logIn(t, server, "disk", 1)
	if got := hex.EncodeToString(h.get(scsi.Good, scsi.CDB{scsi.OpReportLUNs, 9: 255}, 255)); got != "0000001000000000"+"0000000000000000"+"0005000000000000" {
		t.Errorf("the LUNs are %s", got)
	}
	testbed.Must(t, server.Resize("disk", 16<<20))
	h.lun = 1
	h.get(scsi.NoSuchLUN, testUnitReady, 0)
	h.lun = 5
	h.get(scsi.Good, testUnitReady, 0)
	h.lun = 0
	h.vitalPage(scsi.PageSerial) // which leaves the attention
	h.get(scsi.CapacityChanged, testUnitReady, 0)
	h.expectBlocks(16<<20/512-1, make([]byte, 512))
	if size := testbed.Open(t, server.URL("srp", "disk")+"/5").Size(); size != 1<<20 {
		t.Errorf("LUN 5 has %d bytes over SRP", size)
	}
}

func persistentOut(action, kind uint8) scsi.CDB {
	return scsi.CDB{scsi.OpPersistentOut, action, kind, 8: 24}
}

func keys(key, newKey uint64, flags uint8) []byte {
	return append(be.AppendUint64(be.AppendUint64(nil, key), newKey), 0, 0, 0, 0, flags, 0, 0, 0)
}

func TestAReservationHoldsAgainstEveryProtocol(t *testing.T) {
	const register, reserve, preempt, writeExclusive = 0, 1, 4, 1
	server := serve(t, memoryDisk)
	a, b := logIn(t, server, "disk", 1), logIn(t, server, "disk", 2)
	a.put(scsi.Good, persistentOut(register, 0), keys(0, 0x0102030405060708, 0))
	a.put(scsi.Good, persistentOut(reserve, writeExclusive), keys(0x0102030405060708, 0, 0))
	if got := hex.EncodeToString(b.get(scsi.Good, scsi.CDB{scsi.OpPersistentIn, 8: 255}, 255)); got != "00000001"+"00000008"+"0102030405060708" {
		t.Errorf("the keys are %s", got)
	}
	for _, scheme := range []string{"srp", "iser", "iscsi", "nvme+tcp"} {
		device := testbed.Open(t, server.URL(scheme, "disk"))
		_, err := device.ReadAt(make([]byte, 512), 0)
		testbed.Must(t, err)
		if _, err := device.WriteAt(make([]byte, 512), 0); !errors.Is(err, initiator.ErrReserved) {
			t.Errorf("a write over %s: %v", scheme, err)
		}
	}
	b.put(scsi.Good, persistentOut(register, 0), keys(0, 9, 0))
	b.put(scsi.Good, persistentOut(preempt, writeExclusive), keys(9, 0x0102030405060708, 0))
	a.get(scsi.RegistrationPreempted, testUnitReady, 0)
	a.put(scsi.ReservationConflict, write(0, 1), make([]byte, 512))
}

func TestAHostIsToldThatItsReserve6EndedWithItsSession(t *testing.T) {
	server := serve(t, memoryDisk)
	other := logIn(t, server, "disk", 2)
	logIn(t, server, "disk", 1).get(scsi.Good, scsi.CDB{scsi.OpReserve6}, 0)
	other.get(scsi.ReservationConflict, read(0, 1), 512)
	again := logIn(t, server, "disk", 1)
	again.get(scsi.NexusWasLost, testUnitReady, 0)
	other.get(scsi.Good, scsi.CDB{scsi.OpReserve6}, 0)
	again.get(scsi.ReservationConflict, read(0, 1), 512)
}

func (h *host) name() []byte { return scsi.Designator(h.vitalPage(scsi.PageIdentifiers)) }

func (h *host) copyBlocks(want scsi.Result, source, destination []byte, from, to uint64, count uint16) {
	h.Helper()
	list := []byte{3: 64, 11: 28, 15: 0}
	for _, name := range [][]byte{source, destination} {
		list = slices.Concat(list, []byte{0xe4, 4: 1, 3, 0, 16}, name, make([]byte, 8))
	}
	list = be.AppendUint64(be.AppendUint64(be.AppendUint16(append(list, 2, 0, 0, 24, 0, 0, 0, 1, 0, 0), count), from), to)
	h.put(want, scsi.CDB{scsi.OpExtendedCopy, 13: uint8(len(list))}, list)
}

func TestExtendedCopy(t *testing.T) {
	server := serve(t, memoryDisk, millrace.Volume{Name: "other", Source: "mem:8M"})
	h, data := logIn(t, server, "disk", 1), testbed.Bytes(2, 3<<20)
	device := testbed.Open(t, server.URL("nvme+tcp", "disk"))
	_, err := device.WriteAt(data, 0)
	testbed.Must(t, err)
	for _, move := range [][2]uint64{{0, 3}, {3, 1}} { // overlapping, either way
		h.copyBlocks(scsi.Good, h.name(), h.name(), move[0], move[1], 3<<20/512)
		got := make([]byte, len(data))
		if _, err = device.ReadAt(got, int64(move[1])*512); err != nil || !slices.Equal(got, data) {
			t.Fatalf("after the move %v there is other data (%v)", move, err)
		}
	}

	other := logIn(t, server, "other", 1)
	name := other.name()
	h.copyBlocks(scsi.Good, h.name(), name, 1, 0, 8)
	other.expectBlocks(0, data[:4096])
	other.send(other.request(iscsi.OpLogout, iscsi.FlagFinal), nil)
	other.expect(iscsi.OpLogoutResponse)
	h.copyBlocks(scsi.CopyTargetUnreachable, name, h.name(), 0, 0, 8)
}
