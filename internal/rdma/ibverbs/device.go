package ibverbs

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// device is a card. The connection manager keeps it open for the life of the process.
type device struct {
	context *cContext
	caps    rdma.Caps

	mu  sync.Mutex
	qps map[uintptr]*qp
}

func (p *provider) device(context *cContext) (*device, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d := p.devices[context]; d != nil {
		return d, nil
	}
	name := unix.ByteSliceToString(context.device.name[:])
	var attr cDeviceAttr
	if err := lib.queryDevice.Check(addressOf(context), uintptr(unsafe.Pointer(&attr))); err != nil {
		return nil, fmt.Errorf("cannot query %s: %w", name, err)
	}
	iwarp := context.device.transport == transportIWARP
	d := &device{context: context, qps: map[uintptr]*qp{}, caps: rdma.Caps{
		Name: name, Immediate: !iwarp, Invalidates: !iwarp && attr.abilities&deviceInvalidates != 0,
		WaitsForReceive: !iwarp, ExposesReadSinks: iwarp, KeepsUnsignaledData: iwarp,
		Vectors: max(int(context.vectors), 1), MaxCQ: int(attr.maxCQ), MaxQueue: int(attr.maxQueue),
		MaxReads: int(min(attr.maxReadsIn, attr.maxReadsOut, 128)),
	}}
	if attr.srqs > 0 {
		d.caps.MaxSRQ = int(attr.maxSRQ)
	}
	if err := serveEvents(context.asyncFD, d.drainAsyncEvents); err != nil {
		return nil, err
	}
	p.devices[context] = d
	return d, nil
}

var errQPFault = errors.New("the card found a fault in the peer's request, or in the connection")

func (d *device) drainAsyncEvents() {
	var e cAsyncEvent
	for lib.getAsync.Check(addressOf(d.context), uintptr(unsafe.Pointer(&e))) == nil {
		d.mu.Lock()
		q := d.qps[e.element] // which cannot be destroyed before the acknowledgement
		d.mu.Unlock()
		switch {
		case q == nil:
		case e.kind == asyncLastWQE:
			q.lastReceiveTaken()
		case e.kind == asyncQPFatal || e.kind == asyncQPRequest || e.kind == asyncQPAccess:
			q.fail(errQPFault)
		}
		lib.ackAsync.Call(uintptr(unsafe.Pointer(&e)))
	}
}

func (d *device) Caps() rdma.Caps { return d.caps }

type domain struct {
	device *device
	pd     uintptr
}

func (d *device) NewDomain() (rdma.Domain, error) {
	pd, err := lib.allocPD.Create(addressOf(d.context))
	if err != nil {
		return nil, fmt.Errorf("cannot create a protection domain on %s: %w", d.caps.Name, err)
	}
	return &domain{d, pd}, nil
}

func (d *domain) Close() { lib.deallocPD.Call(d.pd) }

type region struct {
	mr     *cMR
	remote rdma.Remote
}

func (d *domain) Register(memory []byte, access rdma.Access) (rdma.Region, error) {
	flags := uintptr(accessLocalWrite)
	if access&rdma.RemoteRead != 0 {
		flags |= accessRemoteRead
	}
	if access&rdma.RemoteWrite != 0 {
		flags |= accessRemoteWrite
	}
	address := addressOf(unsafe.SliceData(memory))
	result, err := lib.regMR.Create(d.pd, address, uintptr(len(memory)), flags)
	if err != nil {
		return nil, pin("a memory region", len(memory), err)
	}
	mr := native.Pointer[cMR](result)
	return &region{mr, rdma.Remote{Address: uint64(address), Key: mr.rkey, Length: uint32(len(memory))}}, nil
}

func (r *region) LocalKey() uint32    { return r.mr.lkey }
func (r *region) Remote() rdma.Remote { return r.remote }

// Close may fail once the card is gone. The pages then stay pinned, and are never given to anyone else.
func (r *region) Close() { lib.deregMR.Call(addressOf(r.mr)) }
