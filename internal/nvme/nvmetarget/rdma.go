package nvmetarget

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
)

var errShortCapsule = errors.New("a capsule is shorter than a command")

type rdmaQueue struct {
	queue
	conn    *engine.Conn
	remote  [1]rdma.Remote
	encoded [nvme.CompletionSize]byte
}

func (s *server) acceptRDMA(in *engine.Incoming) {
	refusal := func(status uint16) []byte { return nvme.Marshal(nvme.RDMAReject{Status: status}) }
	var request nvme.RDMARequest
	if status, cause := checkRequest(in.Offer, &request); cause != nil {
		in.Reject(refusal(status), cause)
		return
	}
	size := int(request.SendSize) + 1
	options := engine.Options{
		PrivateData: nvme.Marshal(nvme.RDMAAccept{ReceiveSize: uint16(size)}), ReadsOut: in.Offer.ReadsIn,
		SendDepth: 2*size + 1, ReceiveDepth: size, ReceiveSize: nvme.CommandSize,
		Attach: func(conn *engine.Conn) engine.Handler {
			q := &rdmaQueue{conn: conn}
			q.init(s, &conn.Endpoint, q)
			q.announced = &request
			return q
		},
	}
	if request.Queue != 0 {
		options.ReceiveSize += maxInCapsule
	}
	_, _ = in.Accept(options, refusal(nvme.RejectResources)) // the engine logs a failure
}

func checkRequest(offer rdma.Params, request *nvme.RDMARequest) (uint16, error) {
	switch err := nvme.Unmarshal(offer.PrivateData, request); {
	case err != nil:
		return nvme.RejectLength, err
	case request.Format != 0:
		return nvme.RejectFormat, fmt.Errorf("unknown NVMe/RDMA record format %d", request.Format)
	case request.SendSize == 0 || request.SendSize >= maxQueueSize:
		return nvme.RejectSendSize, fmt.Errorf("a queue of %d entries: the limits are 2 and %d", int(request.SendSize)+1, maxQueueSize)
	case offer.ReadsIn == 0:
		return nvme.RejectReadDepth, errors.New("the host accepts no RDMA READ")
	}
	return 0, nil
}

func (q *rdmaQueue) Received(m engine.Message) {
	if len(m.Data) < nvme.CommandSize {
		q.conn.Close(errShortCapsule)
		return
	}
	q.receive(m.Data[:nvme.CommandSize], m.Data[nvme.CommandSize:], true)
}

func (*rdmaQueue) kind() uint8 { return nvme.TransportRDMA }

func (*rdmaQueue) describes(sgl uint8) bool {
	return sgl == nvme.SGLKeyed || sgl == nvme.SGLKeyedInvalidate
}

func (q *rdmaQueue) hostMemory(c *command) []rdma.Remote {
	q.remote[0] = rdma.Remote{Address: c.sgl.Address, Key: c.sgl.Key, Length: c.sgl.Length}
	return q.remote[:]
}

func (q *rdmaQueue) fetch(c *command) { q.conn.Fetch(c.data, q.hostMemory(c), (*rdmaFetched)(c)) }

func (q *rdmaQueue) respond(c *command, data rdma.Local, completion nvme.Completion) {
	completion.Encode(q.encoded[:])
	var spent uint32
	if c.sgl.Type == nvme.SGLKeyedInvalidate && c.sgl.Length > 0 {
		spent = c.sgl.Key
	}
	if len(data.Bytes) > 0 {
		q.conn.Push(data, q.hostMemory(c))
	}
	if len(data.Bytes) == 0 || data.Lent {
		q.conn.SendInvalidate(q.encoded[:], rdma.Local{}, spent, nil)
		c.release()
		return
	}
	q.conn.SendInvalidate(q.encoded[:], rdma.Local{}, spent, (*rdmaSent)(c))
}

type (
	rdmaFetched command
	rdmaSent    command
)

func (f *rdmaFetched) Finished(err error) { (*command)(f).fetched(err) }
func (s *rdmaSent) Finished(error)        { (*command)(s).release() }
