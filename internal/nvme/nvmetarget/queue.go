package nvmetarget

import (
	"errors"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/target"
)

var errQueueOverrun = errors.New("the host sent more commands than its queue holds")

// transport is all that differs between RDMA and TCP.
type transport interface {
	// kind returns the transport's number in discovery.
	kind() uint8
	// describes reports whether it can move data by this kind of descriptor.
	describes(sgl uint8) bool
	// fetch fills c.data from the host, and then calls c.fetched.
	fetch(c *command)
	// respond sends data, if there is any, and the completion. It calls c.release when data is free.
	respond(c *command, data rdma.Local, completion nvme.Completion)
}

// queue is a submission queue and its completion queue.
type queue struct {
	server    *server
	endpoint  *engine.Endpoint
	transport transport
	free      *fifo.FreeList[command]

	controller    *controller // nil until Connect
	lane          *target.Lane
	id            uint16
	size          int
	head          int
	noFlowControl bool
	// announced is what an RDMA host said of the queue before Connect.
	announced *nvme.RDMARequest
	// locked says that the queue may do nothing but authenticate.
	locked bool
	auth   *authentication // nil until it tries

	active    []*command // those not yet answered
	fuseFirst *command   // if the last command opened a pair
	closed    bool
}

func (q *queue) init(s *server, endpoint *engine.Endpoint, t transport) {
	q.server, q.endpoint, q.transport, q.free, q.size = s, endpoint, t, s.commands[endpoint.Vector.Index], nvme.AdminQueueSize
}

// Closed ends the queue. Its commands finish in their own time, and none that has not reached a volume will.
func (q *queue) Closed(error) {
	q.closed = true
	for _, c := range q.active {
		c.abort()
	}
	q.breakFuse()
	if q.controller != nil {
		q.controller.queueClosed(q)
	}
	q.lane.Close()
}

// command is one command, from its capsule until its data is sent. It passes through start, admitted (it
// has its buffer), fetched (it has its data), execute and complete.
type command struct {
	nvme.Command
	queue   *queue
	slot    int // in queue.active
	sgl     nvme.SGL
	buffer  engine.Buffer
	data    rdma.Local
	inline  bool // data is the capsule's, and valid only until receive returns
	aborted bool
	disk    *target.Disk
	op      target.Op
	pair    *fusedPair
	// received and damaged track the data of an R2T.
	received int
	damaged  bool
}

// receive takes one capsule. A capsule whose data failed its digest is not intact.
func (q *queue) receive(entry, inCapsule []byte, intact bool) {
	if len(q.active) >= q.size {
		q.endpoint.Close(errQueueOverrun)
		return
	}
	if q.head++; q.head == q.size {
		q.head = 0
	}
	c := q.free.Get()
	c.Command, c.queue, c.slot = nvme.Command(entry), q, len(q.active)
	c.aborted, c.inline, c.pair = false, false, nil
	c.sgl = c.SGL()
	q.active = append(q.active, c)

	status := nvme.Success
	if q.fuseFirst != nil || c.Fuse() != 0 {
		status = q.fuse(c)
	}
	if status == nvme.Success {
		status = c.locateData(inCapsule, intact)
	}
	if status == nvme.Success {
		status = c.validate()
	}
	switch {
	case status != nvme.Success:
		c.fail(status)
	case c.inline || c.sgl.Length == 0:
		c.execute()
	case q.endpoint.Share.Claim(&c.buffer, int(c.sgl.Length), (*admitted)(c)):
		(*admitted)(c).Finished(nil)
	}
}

func (c *command) locateData(inCapsule []byte, intact bool) nvme.Status {
	c.data = rdma.Local{}
	switch {
	case !intact:
		return nvme.TransientError
	case !c.UsesSGL():
		return nvme.InvalidField
	case c.sgl.Length == 0:
	case c.sgl.Length > maxTransfer:
		return nvme.InvalidField
	case c.queue.transport.describes(c.sgl.Type):
	case c.sgl.Type != nvme.SGLInCapsule || !c.SendsData():
		return nvme.InvalidSGLType
	case c.sgl.Address > uint64(len(inCapsule)):
		return nvme.InvalidSGLOffset
	case uint64(c.sgl.Length) > uint64(len(inCapsule))-c.sgl.Address:
		return nvme.InvalidDataLength
	default:
		c.inline, c.data.Bytes = true, inCapsule[c.sgl.Address:][:c.sgl.Length]
	}
	return nvme.Success
}

// validate refuses what it can before any data moves.
func (c *command) validate() nvme.Status {
	q := c.queue
	switch {
	case c.Opcode() == nvme.OpFabrics && c.FabricsType() == nvme.FabricsConnect:
		return nvme.Success
	case q.controller == nil:
		return nvme.SequenceError
	case c.isAuthentication():
		return c.validateAuthentication()
	case q.locked:
		return nvme.AuthRequired
	case q.id != 0:
		return c.validateIO()
	}
	return nvme.Success
}

type admitted command

func (a *admitted) Finished(err error) {
	c := (*command)(a)
	c.data = c.buffer.Local
	if err == nil && !c.aborted && c.SendsData() {
		c.queue.transport.fetch(c)
	} else {
		c.fetched(err)
	}
}

func (c *command) fetched(err error) {
	switch {
	case err != nil:
		c.fail(nvme.TransientError)
	case c.aborted:
		c.fail(nvme.AbortRequested)
	default:
		c.execute()
	}
}

func (c *command) execute() {
	switch {
	case c.Opcode() == nvme.OpFabrics:
		c.executeFabrics()
	case c.queue.id == 0:
		c.queue.controller.executeAdmin(c)
	default:
		c.executeIO()
	}
}

func (c *command) abort() {
	c.aborted = true
	c.op.Abort()
}

func (c *command) fail(status nvme.Status) {
	if c.pair != nil {
		c.pair.fail(c, status)
		return
	}
	c.complete(status, 0, rdma.Local{})
}

func (c *command) succeed(result uint64) { c.complete(nvme.Success, result, rdma.Local{}) }

// reply answers with a page, cut or padded with zeros to the length that the command asks for.
func (c *command) reply(page []byte, length uint64) {
	if length != uint64(len(c.data.Bytes)) {
		c.fail(nvme.InvalidDataLength)
		return
	}
	clear(c.data.Bytes[copy(c.data.Bytes, page):])
	c.complete(nvme.Success, 0, c.data)
}

// retire frees the command's place in the queue.
func (c *command) retire() {
	q := c.queue
	last := len(q.active) - 1
	q.active[last].slot, q.active[c.slot] = c.slot, q.active[last]
	q.active = q.active[:last]
}

func (c *command) complete(status nvme.Status, result uint64, data rdma.Local) {
	q := c.queue
	if c.retire(); q.closed {
		c.release()
		return
	}
	completion := nvme.Completion{Result: result, Head: uint16(q.head), Queue: q.id, ID: c.ID(), Status: status}
	if q.noFlowControl {
		completion.Head = nvme.HeadUnused
	}
	if status != nvme.Success && !status.IsPathError() && status != nvme.AbortRequested && status != nvme.ControllerBusy {
		completion.Status |= nvme.DoNotRetry
	}
	q.transport.respond(c, data, completion)
}

func (c *command) release() {
	c.buffer.Release()
	free := c.queue.free
	c.queue, c.disk, c.data.Bytes, c.op.Data.Bytes = nil, nil, nil, nil
	free.Put(c)
}
