package scsitarget

import (
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

const probeInterval = 5 * time.Second

// RDMA is the data mover of SRP and iSER. A task's Remote names the host's memory: for a write, the part
// that did not come with the command.
type RDMA struct {
	Conn *engine.Conn
	// Invalidates says that the host wants a response to invalidate its command's key.
	Invalidates bool
	probe       reactor.Timer
}

// Start ties the mover to a connection. InfiniBand and RoCE notice a vanished host only by sending to it,
// so there an empty WRITE goes out now and then.
func (m *RDMA) Start(conn *engine.Conn) {
	if m.Conn = conn; !conn.Caps.Software && !conn.Caps.ExposesReadSinks {
		conn.Vector.StartTimer(&m.probe, probeInterval, (*prober)(m))
	}
}

// Stop follows the end of the connection.
func (m *RDMA) Stop() { m.Conn.Vector.StopTimer(&m.probe) }

type prober RDMA

func (p *prober) Run() {
	p.Conn.Write(nil, rdma.Local{}, rdma.Remote{}, nil)
	p.Conn.Vector.StartTimer(&p.probe, probeInterval, p)
}

// Fetch implements Transport.
func (m *RDMA) Fetch(t *Task) {
	m.Conn.Fetch(t.Data.Slice(t.Received, len(t.Data.Bytes)), t.Remote, (*rdmaFetched)(t))
}

// Cancel implements Transport. A READ cannot be taken back, and needs nothing of the host's software.
func (*RDMA) Cancel(*Task) {}

// Answer writes data to the host, sends the response behind it, and releases the task.
func (m *RDMA) Answer(t *Task, data rdma.Local, response []byte) {
	var spent uint32
	if m.Invalidates && len(t.Remote) == 1 {
		spent = t.Remote[0].Key
	}
	if len(data.Bytes) > 0 {
		m.Conn.Push(data, t.Remote)
	}
	if len(data.Bytes) > 0 && !data.Lent {
		m.Conn.SendInvalidate(response, rdma.Local{}, spent, (*rdmaSent)(t))
		return
	}
	m.Conn.SendInvalidate(response, rdma.Local{}, spent, nil)
	t.Release()
}

type (
	rdmaFetched Task
	rdmaSent    Task
)

func (f *rdmaFetched) Finished(err error) { (*Task)(f).Fetched(err) }
func (s *rdmaSent) Finished(error)        { (*Task)(s).Release() }
