package nfsserver_test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

// A large file in tmpfs takes writes through its memory. Nothing that a host or a local program sees may differ.
func TestWritesThatArriveTogetherAreAllMadeAndDated(t *testing.T) {
	s := newSite(t, "/dev/shm", millrace.Volume{NoRootSquash: true})
	want := bytes.Repeat([]byte("."), 2<<20)
	s.put("file", string(want), 0o644)
	h := s.connect()
	file, owner, random := h.lookup("file"), h.Credential, rand.New(rand.NewPCG(1, 2))
	past := time.Unix(1e9, 0)
	for round := range 50 {
		must(t, os.Chtimes(s.path("file"), past, past))
		var calls []byte
		const writes = 20
		refusals := 0
		for i := range writes {
			offset, data := i*100_000+random.IntN(50_000), strings.Repeat(string(rune('A'+round)), 1+random.IntN(9000))
			if i == 10 && round%5 == 1 { // across the end
				offset = len(want) - len(data)/2
				want = append(want, make([]byte, offset+len(data)-len(want))...)
			}
			if h.Credential = owner; i != 10 && random.IntN(8) == 0 {
				h.Credential = oncrpc.Credential{User: 54321, Group: 54321}
				refusals++
			} else {
				copy(want[offset:], data)
			}
			calls = append(calls, record(h.encode(nfs.Program, nfs.Write, file, uint64(offset), len(data), nfs.Unstable, data))...)
		}
		_, err := h.Write(calls)
		must(t, err)
		var latest nfs.Attributes
		for range writes {
			r, err := h.receive()
			must(t, err)
			if nfs.Status(r.Uint32()) == nfs.Denied {
				refusals--
			}
			if r.Bool() {
				_, _, _ = r.Uint64(), nfs.DecodeTime(r), nfs.DecodeTime(r)
			}
			// A worker opens the file, and its reply may come after those of later writes.
			var after nfs.Attributes
			after.DecodeOptional(r)
			if a, b := after.Modified, latest.Modified; cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
				cmp.Compare(a.Nanoseconds, b.Nanoseconds), cmp.Compare(after.Size, latest.Size)) > 0 {
				latest = after
			}
		}
		var now nfs.Attributes
		now.Decode(h.expect(nil, nfs.GetAttr, file))
		got, err := os.ReadFile(s.path("file"))
		must(t, err)
		if !bytes.Equal(got, want) || refusals != 0 {
			t.Fatalf("round %d: wrong bytes, or %d too few refusals", round, refusals)
		}
		if now.Modified != latest.Modified || now.Size != latest.Size || int64(now.Modified.Seconds) == past.Unix() {
			t.Fatalf("round %d: the file has %+v, and the newest reply said %+v", round, now, latest)
		}
	}
}
