package srp

import (
	"errors"
	"reflect"
	"testing"

	"github.com/millrace-storage/millrace/internal/rdma"
)

// indirect returns a read whose table lists 512-byte pieces, of which the command holds some.
func indirect(listed, held int, total uint32) []byte {
	unit := (&Command{}).Append(nil)
	unit[5], unit[7] = formatIndirect, uint8(held)
	unit = be.AppendUint32(be.AppendUint32(append(unit, make([]byte, 12)...), uint32(listed*descriptorSize)), total)
	for range held {
		unit = be.AppendUint32(append(unit, make([]byte, 12)...), 512)
	}
	return unit
}

func TestDescriptorTables(t *testing.T) {
	for name, c := range map[string]struct {
		unit []byte
		want error
	}{
		"whole":         {indirect(255, 255, 255*512), nil},
		"partly remote": {indirect(3, 2, 1536), ErrUnsupported},
		"wrong total":   {indirect(2, 2, 1536), ErrMalformed},
		"overfull":      {indirect(1, 2, 1024), ErrMalformed},
		"cut":           {indirect(2, 2, 1024)[:99], ErrMalformed},
	} {
		if err := new(Command).Parse(c.unit, 0); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func FuzzCommand(f *testing.F) {
	f.Add(indirect(2, 2, 1024), uint16(0))
	f.Add((&Command{Outbound: true, Memory: []rdma.Remote{{Length: 512}}}).Append(nil), uint16(0))
	f.Add(append((&Command{Outbound: true, Immediate: []byte{1}}).Append(nil), 1), uint16(ImmediateOffset))
	f.Fuzz(func(t *testing.T, unit []byte, offset uint16) {
		_, _ = ParseFunction(unit)
		_, _ = Unmarshal[Login](unit)
		var c Command
		if c.Parse(unit, int(offset)) != nil {
			return
		}
		total := len(c.Immediate)
		for _, piece := range c.Memory {
			total += int(piece.Length)
		}
		if total != int(c.Length) {
			t.Fatalf("%d bytes of memory for a length of %d", total, c.Length)
		}
	})
}

func FuzzResponse(f *testing.F) {
	f.Add((&Response{Tag: 1, Residual: -3, Sense: []byte{0x70}, HasCode: true}).Append(nil))
	f.Fuzz(func(t *testing.T, unit []byte) {
		_, _ = Unmarshal[Accept](unit)
		_, _ = Unmarshal[Reject](unit)
		var r, again Response
		if r.Parse(unit) != nil || r.Residual == 0 || len(r.Sense) == 0 {
			return
		}
		if err := again.Parse(r.Append(nil)); err != nil || !reflect.DeepEqual(r, again) {
			t.Fatalf("%+v became %+v (%v)", r, again, err)
		}
	})
}
