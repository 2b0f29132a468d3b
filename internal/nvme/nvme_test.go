package nvme

import (
	"encoding/binary"
	"testing"
)

func TestStructuresHaveTheirSpecifiedSizes(t *testing.T) {
	for size, structures := range map[int][]any{
		IdentifySize: {Controller{}, Namespace{}}, 1024: {ConnectData{}, DiscoveryHeader{}, DiscoveryEntry{}},
		32: {RDMARequest{}, RDMAAccept{}}, 4: {RDMAReject{}},
	} {
		for _, s := range structures {
			if got := binary.Size(s); got != size {
				t.Errorf("%T has %d bytes, not %d", s, got, size)
			}
		}
	}
}

func FuzzCodecs(f *testing.F) {
	command := NewCommand(OpRead, 1)
	command.SetSGL(SGL{Address: 1, Length: 2, Key: 3, Type: SGLKeyed})
	f.Add(command[:])
	f.Add(AppendDescriptor(AppendDescriptor(nil, DescriptorNGUID, make([]byte, 16)), DescriptorUUID, make([]byte, 16)))
	f.Fuzz(func(t *testing.T, input []byte) {
		if id := FindDescriptor(input, DescriptorUUID); len(id) > max(len(input)-4, 0) {
			t.Fatalf("a descriptor of %d bytes", len(id))
		}
		var ns Namespace
		if err := Unmarshal(input, &ns); (err == nil) != (len(input) >= IdentifySize) {
			t.Fatal(err)
		}
		ns.Format()
		if len(input) < CommandSize {
			return
		}
		var again Command
		sgl := (*Command)(input).SGL()
		if again.SetSGL(sgl); sgl.Length < 1<<24 && again.SGL() != sgl {
			t.Fatalf("%+v became %+v", sgl, again.SGL())
		}
		completion := DecodeCompletion(input)
		if completion.Encode(again[:]); DecodeCompletion(again[:]) != completion {
			t.Fatalf("%+v did not survive", completion)
		}
	})
}
