package nvmetarget

import (
	"net"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
	"github.com/millrace-storage/millrace/internal/rdma"
)

type tcpQueue struct {
	queue
	nvmetcp.Wire
	awaiting fifo.Table[*command] // by transfer tag: those whose R2T is open
	arriving nvmetcp.Transfer
	encoded  [nvme.CompletionSize]byte
}

func (s *server) acceptTCP(conn *engine.TCPConn) engine.TCPHandler {
	conn.Linger = true // Linux sends from the program that does the I/O, which a reset kills with SIGPIPE
	q := &tcpQueue{}
	q.init(s, &conn.Endpoint, q)
	q.Init(conn, q, maxInCapsule)
	return q
}

func (q *tcpQueue) Greeted(hello nvmetcp.Hello) nvmetcp.Fault {
	q.Digests = hello.Digests
	q.Greet(nvmetcp.Hello{Digests: hello.Digests, Limit: maxTransfer})
	return 0
}

func (q *tcpQueue) Message(_ uint8, header, data []byte, intact bool) nvmetcp.Fault {
	q.receive(header, data, intact)
	return 0
}

func (*tcpQueue) kind() uint8              { return nvme.TransportTCP }
func (*tcpQueue) describes(sgl uint8) bool { return sgl == nvme.SGLTransport }

func (q *tcpQueue) fetch(c *command) {
	tag, entry := q.awaiting.Take()
	*entry, c.received, c.damaged = c, 0, false
	q.SendTransfer(nvmetcp.R2T, 0, nvmetcp.Transfer{Command: c.ID(), Tag: uint16(tag), Length: c.sgl.Length}, rdma.Local{})
}

func (q *tcpQueue) Destination(t nvmetcp.Transfer, _ uint8) ([]byte, nvmetcp.Fault) {
	c := q.awaiting.Get(int(t.Tag))
	if c == nil || c.ID() != t.Command {
		return nil, nvmetcp.FaultField
	}
	rest := c.data.Bytes[c.received:]
	if int(t.Offset) != c.received || int(t.Length) > len(rest) {
		return nil, nvmetcp.FaultRange
	}
	q.arriving = t
	return rest[:t.Length], 0
}

func (q *tcpQueue) Arrived(intact bool) nvmetcp.Fault {
	tag := int(q.arriving.Tag)
	c := q.awaiting.Items[tag]
	c.damaged = c.damaged || !intact
	if c.received += int(q.arriving.Length); c.received < len(c.data.Bytes) {
		return 0
	}
	q.awaiting.Remove(tag)
	if c.damaged {
		c.fetched(nvme.TransientError)
	} else {
		c.fetched(nil)
	}
	return 0
}

func (q *tcpQueue) respond(c *command, data rdma.Local, completion nvme.Completion) {
	sendsData := len(data.Bytes) > 0
	// Without flow control, successful data needs no completion behind it.
	implied := sendsData && q.noFlowControl && completion.Result == 0
	if sendsData {
		flags := uint8(nvmetcp.FlagLast)
		if implied {
			flags |= nvmetcp.FlagSuccess
		}
		q.SendTransfer(nvmetcp.C2HData, flags, nvmetcp.Transfer{Command: c.ID(), Length: uint32(len(data.Bytes))}, data)
	}
	if !implied {
		completion.Encode(q.encoded[:])
		q.Send(nvmetcp.CapsuleResp, 0, q.encoded[:], rdma.Local{})
	}
	if sendsData && !data.Lent {
		q.Conn.Stream.Notify((*tcpSent)(c))
	} else {
		c.release()
	}
}

type tcpSent command

func (s *tcpSent) Run() { (*command)(s).release() }

func (q *tcpQueue) Closed(cause error) {
	q.queue.Closed(cause)
	for _, c := range q.awaiting.Items {
		if c != nil {
			c.fetched(net.ErrClosed)
		}
	}
}
