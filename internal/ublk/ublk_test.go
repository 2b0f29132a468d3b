package ublk

import (
	"encoding/binary"
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
)

func TestStructuresHaveTheKernelsSizes(t *testing.T) {
	got := [...]int{binary.Size(controlArgument{}), binary.Size(deviceInfo{}), binary.Size(parameters{}), descriptorSize}
	if want := [...]int{32, 64, 60, 24}; got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestWithoutTheDriverItSaysWhatToLoad(t *testing.T) {
	if _, err := open(filepath.Join(t.TempDir(), "none")); err == nil || !strings.Contains(err.Error(), "modprobe ublk_drv") {
		t.Error(err)
	}
}

func TestDescribe(t *testing.T) {
	p, err := describe(millrace.Info{Size: 5000, BlockSize: 1, MaxTransfer: 1 << 20})
	if err != nil || p.BlockShift != 9 || p.Sectors != 9 || p.MaxSectors != maxTransfer>>sectorShift || p.MaxDiscardSectors != 0 {
		t.Errorf("a file gives %+v, %v", p, err)
	}
	p, err = describe(millrace.Info{Size: 1 << 20, BlockSize: 4096, MaxTransfer: 1 << 20, MaxDiscard: 1 << 40, ReadOnly: true})
	if err != nil || p.Attributes != attributeReadOnly || p.Parts != hasBasic {
		t.Errorf("a read-only volume gives %+v, %v", p, err)
	}
	for _, info := range []millrace.Info{
		{Size: 100, BlockSize: 1, MaxTransfer: 1 << 20}, {Size: 1 << 30, BlockSize: 1 << 20, MaxTransfer: 1 << 20}, {Size: 1 << 20, BlockSize: 512, MaxTransfer: 512},
	} {
		if _, err := describe(info); err == nil {
			t.Errorf("%+v was accepted", info)
		}
	}
}

func TestTranslate(t *testing.T) {
	var r millrace.Request
	buffer := make([]byte, 8192)
	if err := translate(descriptor{operation: opWrite | flagFUA, sector: 3, sectors: 2}, buffer, &r); err != nil ||
		r.Op != millrace.Write || !r.FUA || r.Offset != 1536 || len(r.Data) != 1024 {
		t.Errorf("a durable write gives %+v, %v", r, err)
	}
	if err := translate(descriptor{operation: opWriteZeroes | flagNoUnmap, sectors: 1 << 21}, buffer, &r); err != nil ||
		r.Op != millrace.WriteZeroes || r.FUA || r.Deallocate || r.Length != 1<<30 || r.Data != nil {
		t.Errorf("zeroing gives %+v, %v", r, err)
	}
	if err := translate(descriptor{operation: opFlush, sector: 1<<64 - 1}, buffer, &r); err != nil || r.Op != millrace.Flush {
		t.Errorf("a flush gives %+v, %v", r, err)
	}
	if err := translate(descriptor{operation: 10}, buffer, &r); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a zone operation gives %v", err)
	}
}
