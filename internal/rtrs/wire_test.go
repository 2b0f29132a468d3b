package rtrs

import (
	"bytes"
	"encoding/hex"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/rdma"
)

var (
	sampleRequest  = connectRequest{index: 2, count: 9, reconnects: 1, path: uuid.UUID{0xAA}, session: uuid.UUID{0xBB}, mayCreate: true}
	linuxsGeometry = geometry{512, 124 << 10, 4 << 10}
	sampleSink     = rdma.Remote{Address: 0x1122, Key: 0x33, Length: 512}
)

func TestLayouts(t *testing.T) {
	zeros := func(n int) string { return strings.Repeat("00", n) }
	for want, got := range map[string][]byte{
		"0000bd1b0002020009000100aa" + zeros(15) + "bb" + zeros(15) + "01" + zeros(11): sampleRequest.encode(),
		"bd1b00020000000200f001000010000002000000" + zeros(36):                         connectReply{0, linuxsGeometry, flagNewKeys}.encode(),
		"bd1b0002faff" + zeros(50):                                                     connectReply{errno: unix.ENXIO}.encode(),
		"010001000000000022110000000000003300000000020000":                             encodeInfoReply(sampleSink),
		"030020000000010022110000000000003300000000020000":                             header{messageSize: 32, sink: sampleSink}.append(nil),
		"02002000": header{write: true, messageSize: 32}.append(nil),
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x, want %s", got, want)
		}
	}
	if got := encodeReply(7, unix.EIO); got != 0x10280007 {
		t.Errorf("a reply's immediate is %#x", got)
	}
}

func TestInfoReplyMustCoverAllChunks(t *testing.T) {
	g := geometry{depth: 2, maxData: 4096, maxHeader: 4096}
	for length, valid := range map[uint32]bool{16384: true, 8192: false, 16385: false, 24576: false, 0: false} {
		if _, err := decodeInfoReply(encodeInfoReply(rdma.Remote{Length: length}), g); (err == nil) != valid {
			t.Errorf("%d bytes: %v", length, err)
		}
	}
}

func TestChunksFitTheLockedMemoryLimit(t *testing.T) {
	for _, limit := range []uint64{8 << 20, 64 << 20, 1 << 30, math.MaxUint64} {
		g := geometryFor(rdma.Caps{}, limit)
		if _, err := decodeConnectReply(connectReply{geometry: g}.encode()); err != nil || uint64(g.depth*g.chunkSize()) > limit/4 {
			t.Errorf("a limit of %d gives %+v: %v", limit, g, err)
		}
	}
	if g := geometryFor(rdma.Caps{Software: true}, 64<<10); g.depth <= 128 {
		t.Errorf("software has only %d chunks", g.depth)
	}
}

type grants chan int

func (g grants) granted(chunk int) { g <- chunk }

func TestAChunkHasOneHolder(t *testing.T) {
	p := newPermits(1, 4)
	var held [4]atomic.Bool
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			mine := make(grants, 1)
			for range 2000 {
				chunk, ok := p.take()
				if !ok {
					p.await(mine)
					chunk = <-mine
				}
				if held[chunk].Swap(true) || chunk == 0 {
					t.Errorf("chunk %d was not free", chunk)
				}
				held[chunk].Store(false)
				p.put(chunk)
			}
		})
	}
	group.Wait()
	if free := p.free[0].Load(); free != 0b1110 {
		t.Errorf("afterwards, chunks %b are free", free)
	}
}

func FuzzDecode(f *testing.F) {
	for _, seed := range [][]byte{
		sampleRequest.encode(), connectReply{geometry: linuxsGeometry}.encode(), encodeInfoRequest("s"),
		encodeInfoReply(rdma.Remote{Length: 64 << 20}), header{sink: sampleSink}.append(nil),
	} {
		for n := range min(len(seed), connectSize) + 1 {
			f.Add(seed[:n], uint16(0))
		}
		f.Add(seed, uint16(4))
	}
	f.Fuzz(func(t *testing.T, p []byte, offset uint16) {
		if r, err := decodeConnectRequest(p); err == nil && !bytes.Equal(r.encode()[6:44], p[6:44]) {
			t.Errorf("%+v does not encode as it came", r)
		}
		if r, err := decodeConnectReply(p); err == nil && r.errno == 0 && (r.depth-1)<<r.offsetBits()|(r.chunkSize()-1) > payloadMask {
			t.Errorf("%+v does not fit an immediate", r)
		}
		if name, err := decodeInfoRequest(p); err == nil && len(name) > maxName {
			t.Errorf("a name of %d bytes", len(name))
		}
		if chunks, err := decodeInfoReply(p, linuxsGeometry); err == nil && len(chunks) != linuxsGeometry.depth {
			t.Errorf("%d chunks", len(chunks))
		}
		if h, ok := decodeHeader(p, int(offset)); ok && h.messageSize > int(offset) {
			t.Errorf("%+v starts before its chunk", h)
		}
		decodeNewKey(p, int(offset))
	})
}
