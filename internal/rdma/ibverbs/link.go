package ibverbs

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	// retryForever is the most retries, and for a missing receive means no limit.
	retryForever = 7
	// rejectedByConsumer is InfiniBand's reason for a refusal by the application.
	rejectedByConsumer = 28
)

// link is a connection manager id.
type link struct {
	provider      *provider
	id            *cID
	device        *device
	local, remote netip.AddrPort
	offer         rdma.Params
	events        chan event // those that a step of the handshake waits for
	qp            atomic.Pointer[qp]
	live          atomic.Bool // any further event is the end
}

func (p *provider) newLink(id *cID) *link {
	l := &link{provider: p, id: id, events: make(chan event, 4)}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.links[id] = l
	return l
}

func (l *link) Device() rdma.Device                       { return l.device }
func (l *link) Addresses() (local, remote netip.AddrPort) { return l.local, l.remote }
func (l *link) Offer() rdma.Params                        { return l.offer }
func (l *link) Close()                                    { l.provider.destroyID(l.id) }

func (l *link) describe() (err error) {
	l.local, l.remote = l.id.local.parse(), l.id.remote.parse()
	l.device, err = l.provider.device(l.id.verbs)
	return err
}

func (l *link) requested(listening *listener, offer rdma.Params) {
	if listening == nil || l.describe() != nil {
		l.Reject(nil)
		l.Close()
		return
	}
	l.offer = offer
	listening.incoming(l)
}

// notify runs on the dispatcher, and so never blocks.
func (l *link) notify(e event) {
	switch {
	case e.kind == eventAddressChange || e.kind == eventTimewaitExit:
	case e.kind == eventEstablished || !l.live.Load():
		l.live.Store(e.kind == eventEstablished || l.live.Load())
		select {
		case l.events <- e:
		default:
		}
	default:
		l.qp.Load().fail(e.err())
	}
}

func (e event) err() error {
	switch {
	case e.kind == eventDisconnected:
		return io.EOF
	case e.kind == eventRejected && (e.status == rejectedByConsumer || len(e.params.PrivateData) > 0 && e.status < 0):
		return &rdma.RejectedError{PrivateData: e.params.PrivateData}
	case e.kind == eventRejected:
		return unix.ECONNREFUSED
	case e.status < 0:
		return unix.Errno(-e.status)
	}
	return fmt.Errorf("RDMA connection event %d, status %d", e.kind, e.status)
}

// await returns the next event, which must be of a kind. Err is that of the call that should cause it.
func (l *link) await(ctx context.Context, kind int32, err error) (event, error) {
	if err != nil {
		return event{}, err
	}
	select {
	case e := <-l.events:
		if e.kind != kind {
			return e, e.err()
		}
		return e, nil
	case <-ctx.Done():
		return event{}, ctx.Err()
	}
}

func (l *link) resolve(ctx context.Context, local netip.Addr, remote netip.AddrPort) error {
	_, err := l.await(ctx, eventAddressResolved, lib.resolveAddress.Check(addressOf(l.id),
		uintptr(unsafe.Pointer(sockaddr(netip.AddrPortFrom(local, 0)))), uintptr(unsafe.Pointer(sockaddr(remote))), resolveMilliseconds))
	if err == nil {
		_, err = l.await(ctx, eventRouteResolved, lib.resolveRoute.Check(addressOf(l.id), resolveMilliseconds))
	}
	if err != nil {
		return err
	}
	return l.describe()
}

func (l *link) connParam(params rdma.Params) *cConnParam {
	most := l.device.caps.MaxReads
	return &cConnParam{
		privateData: unsafe.Pointer(unsafe.SliceData(params.PrivateData)), length: uint8(len(params.PrivateData)),
		readsIn: uint8(min(params.ReadsIn, most)), readsOut: uint8(min(params.ReadsOut, most)),
		retries: retryForever, rnrRetries: retryForever,
	}
}

func (l *link) Connect(ctx context.Context, params rdma.Params) (rdma.Params, error) {
	e, err := l.await(ctx, eventEstablished, lib.connect.Check(addressOf(l.id), uintptr(unsafe.Pointer(l.connParam(params)))))
	if err == nil {
		l.qp.Load().shortenRNRTimer()
	}
	return e.params, err
}

func (l *link) Accept(_ context.Context, params rdma.Params) error {
	params.ReadsIn, params.ReadsOut = min(params.ReadsIn, l.offer.ReadsOut), min(params.ReadsOut, l.offer.ReadsIn)
	if l.live.Store(true); len(l.events) > 0 { // the requester has given up
		return (<-l.events).err()
	}
	err := lib.accept.Check(addressOf(l.id), uintptr(unsafe.Pointer(l.connParam(params))))
	if err == nil {
		l.qp.Load().shortenRNRTimer()
	}
	return err
}

func (l *link) Reject(privateData []byte) {
	lib.reject.Call(addressOf(l.id), uintptr(unsafe.Pointer(unsafe.SliceData(privateData))), uintptr(len(privateData)))
}
