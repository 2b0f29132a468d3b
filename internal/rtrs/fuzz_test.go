package rtrs

import (
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/rdma"
)

// FuzzServer greets with any bytes, and on a good path writes any request, twice, with any immediate. Then the
// server must end that path when told nonsense, and still serve another.
func FuzzServer(f *testing.F) {
	greeting := connectRequest{count: 2, path: uuid.UUID{1}, session: uuid.UUID{2}, mayCreate: true}.encode()
	aRead := header{messageSize: 4, sink: rdma.Remote{Length: 512}}.append([]byte("text"))
	f.Add(greeting, aWrite, uint32(0), uint32(4))
	f.Add(greeting, aRead, uint32(512), uint32(516))
	f.Add(greeting[:40], aWrite, uint32(100), uint32(kindHeartbeat))
	f.Fuzz(func(t *testing.T, greeting, request []byte, at, immediate uint32) {
		b := newBed(t)
		bystander := b.openAnother()
		_, _ = b.dial(greeting)
		p := b.openAnother()
		to := p.chunks[0]
		to.Address += uint64(at)
		p.conn.Vector.Call(func() {
			for range 2 {
				p.conn.WriteImmediate(nil, rdma.Local{Bytes: request}, to, immediate, nil)
			}
			p.conn.Send([]byte{0}, rdma.Local{}, nil)
		})
		select {
		case <-p.conn.Gone():
		case <-time.After(patience):
			t.Fatal("the path goes on")
		}
		bystander.send(aWrite, bystander.chunks[3], 3, 4)
		b.expectReply(bystander, 3)
	})
}
