package oncrpc

import (
	"reflect"
	"testing"

	"github.com/millrace-storage/millrace/internal/rdma"
)

func FuzzRDMAHeader(f *testing.F) {
	segment := rdma.Remote{Address: 1 << 40, Key: 7, Length: 4096}
	var w Writer
	(&RDMAHeader{XID: 1, Reads: []ReadSegment{{96, segment}}, Writes: []rdma.Remote{segment}, WriteEnds: []int{0, 1}, Reply: []rdma.Remote{segment}}).Encode(&w)
	for length := range len(w) + 1 {
		f.Add([]byte(w[:length]))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		var first, second RDMAHeader
		r := Reader{Rest: message}
		if first.Decode(&r); r.Bad || first.Version != RDMAVersion || first.Kind > RDMANoMessage {
			return
		}
		var w Writer
		first.Encode(&w)
		if second.Decode(&Reader{Rest: w}); !reflect.DeepEqual(first, second) || max(len(first.Reads), len(first.Writes), len(first.Reply)) > MaxSegments {
			t.Errorf("%+v came back as %+v", first, second)
		}
	})
}

func FuzzMessage(f *testing.F) {
	var call, reply Writer
	(&CallHeader{1, Procedure{100003, 3, 6}, Credential{User: 1000, GroupCount: 2}}).Encode(&call)
	EncodeReply(&reply, 1, BadCredential)
	for _, seed := range [][]byte{call, reply, Terms{4096, 1024, true}.Marshal()} {
		for length := range len(seed) + 1 {
			f.Add(seed[:length])
		}
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if err := DecodeReply(&Reader{Rest: message}); err != nil && err.Error() == "" {
			t.Error("an error without a text")
		}
		if sizes := ParseTerms(message); sizes != ParseTerms(sizes.Marshal()) || min(sizes.Send, sizes.Receive) < 1024 {
			t.Errorf("inline sizes %v", sizes)
		}
		var first, second CallHeader
		if outcome, err := first.Decode(&Reader{Rest: message}); outcome == Success && err == nil {
			var w Writer
			first.Encode(&w)
			if _, err := second.Decode(&Reader{Rest: w}); err != nil || first != second {
				t.Errorf("%+v came back as %+v, %v", first, second, err)
			}
		}
	})
}
