package scsitarget

import (
	"slices"
	"testing"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/scsi"
	"github.com/millrace-storage/millrace/internal/target"
	"github.com/millrace-storage/millrace/volume/memory"
)

func TestEveryCommandDescribesItsWholeCDB(t *testing.T) {
	for _, c := range commands {
		if got, want := len(c.usageData()), (&scsi.CDB{c.opcode}).Size(); got != want {
			t.Errorf("opcode %#x: %d bytes of usage data for a CDB of %d", c.opcode, got, want)
		}
	}
}

func FuzzParameterLists(f *testing.F) {
	const size = 1 << 20
	volume, err := memory.New(size)
	if err != nil {
		f.Fatal(err)
	}
	disk, err := target.NewCatalog("test", "").NewDisk("disk", volume, target.DiskOptions{})
	if err != nil {
		f.Fatal(err)
	}
	disk.ID = uuid.UUID{1}
	f.Add(slices.Concat([]byte{3: 32, 11: 28, 15: 0}, []byte{targetByName, 4: 1, 3, 0, 16}, naaOf(disk), make([]byte, 8), []byte{blockToBlock, 3: 24, 11: 1, 27: 1}))
	f.Add([]byte{1: 22, 3: 16, 19: 1, 23: 0})
	f.Add(append(make([]byte, 4), modePages[1]...))
	f.Fuzz(func(t *testing.T, list []byte) {
		_, _ = checkModeList(list, false, 512), checkModeList(list, true, 512)
		extents, _ := parseUnmap(disk, list)
		segments, _ := parseCopy(list, []*target.Disk{disk})
		for _, s := range segments {
			extents = append(extents, target.Extent{Offset: s.from, Length: s.length}, target.Extent{Offset: s.to, Length: s.length})
		}
		for _, e := range extents {
			if e.Offset < 0 || e.Length < 0 || e.Offset+e.Length > size {
				t.Fatalf("accepted %+v", e)
			}
		}
	})
}
