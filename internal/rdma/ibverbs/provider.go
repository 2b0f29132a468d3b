package ibverbs

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	listenBacklog       = 1024
	resolveMilliseconds = 5000
	maxPortDraws        = 64
)

// provider is the process's one connection manager channel.
type provider struct {
	channel uintptr

	// lifetime keeps ids and QPs from being destroyed while the library turns an event into changes to them.
	lifetime sync.RWMutex

	mu        sync.Mutex
	links     map[*cID]*link
	listeners map[*cID]*listener
	devices   map[*cContext]*device
}

// Load returns the provider, or why there can be none.
var Load = sync.OnceValues(func() (rdma.Provider, error) {
	if cards, _ := os.ReadDir("/sys/class/infiniband"); len(cards) == 0 {
		return nil, fmt.Errorf("this machine has no RDMA device: %w", rdma.ErrNoDevice)
	}
	if err := loadLibraries(); err != nil {
		return nil, err
	}
	channel, err := lib.createEventChannel.Create()
	if err != nil {
		return nil, fmt.Errorf("cannot open /dev/infiniband/rdma_cm (%w): load the rdma_ucm module, and check who may use it", err)
	}
	p := &provider{channel: channel, links: map[*cID]*link{}, listeners: map[*cID]*listener{}, devices: map[*cContext]*device{}}
	return p, serveEvents(native.Pointer[cEventChannel](channel).fd, func() {
		for p.dispatch() {
			continue
		}
	})
})

// event is what a connection manager event said.
type event struct {
	kind, status int32
	params       rdma.Params // as the peer sees them
}

func (p *provider) dispatch() bool {
	p.lifetime.Lock()
	defer p.lifetime.Unlock()
	var raw *cEvent
	if err := lib.getCMEvent.Check(p.channel, uintptr(unsafe.Pointer(&raw))); err != nil {
		return !errors.Is(err, unix.EAGAIN)
	}
	id, listenID := raw.id, raw.listener
	e := event{raw.kind, raw.status, rdma.Params{ReadsIn: int(raw.param.readsOut), ReadsOut: int(raw.param.readsIn)}}
	if raw.param.privateData != nil {
		e.params.PrivateData = bytes.Clone(unsafe.Slice((*byte)(raw.param.privateData), raw.param.length))
	}
	lib.ackCMEvent.Call(addressOf(raw))

	p.mu.Lock()
	l, listening := p.links[id], p.listeners[listenID]
	p.mu.Unlock()
	if e.kind == eventConnectRequest {
		go p.newLink(id).requested(listening, e.params)
	} else if l != nil {
		l.notify(e)
	}
	return true
}

func (p *provider) newID() (id *cID, err error) {
	err = lib.createID.Check(p.channel, uintptr(unsafe.Pointer(&id)), 0, portSpaceTCP)
	return id, err
}

func (p *provider) destroyID(id *cID) {
	p.lifetime.RLock()
	defer p.lifetime.RUnlock()
	p.mu.Lock()
	delete(p.links, id)
	delete(p.listeners, id)
	p.mu.Unlock()
	lib.destroyID.Call(addressOf(id))
}

func (p *provider) bind(address netip.AddrPort) (*cID, error) {
	id, err := p.newID()
	if err != nil {
		return nil, err
	}
	on := int32(1)
	if err = lib.setOption.Check(addressOf(id), optionLevelID, optionFamilyOnly, uintptr(unsafe.Pointer(&on)), 4); err == nil {
		err = lib.bind.Check(addressOf(id), uintptr(unsafe.Pointer(sockaddr(address))))
	}
	if err != nil {
		p.destroyID(id)
		return nil, err
	}
	return id, nil
}

// contextsOf returns the devices that a bound id listens on.
func contextsOf(id *cID) []*cContext {
	if id.verbs != nil {
		return []*cContext{id.verbs}
	}
	var count int32
	list, err := lib.listDevices.Create(uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return nil
	}
	defer lib.freeDevices.Call(list)
	return slices.Clone(unsafe.Slice(native.Pointer[*cContext](list), count))
}

func (p *provider) Owns(address netip.Addr) bool {
	id, err := p.bind(netip.AddrPortFrom(address, 0))
	if err != nil {
		return false
	}
	defer p.destroyID(id)
	return id.verbs != nil || address.IsUnspecified() && len(contextsOf(id)) > 0
}

type listener struct {
	provider *provider
	id       *cID
	address  netip.AddrPort
	iwarp    bool
	incoming func(rdma.Link)
	close    sync.Once
}

func (p *provider) Listen(address netip.AddrPort, incoming func(rdma.Link)) (rdma.Listener, error) {
	id, err := p.bind(address)
	if err != nil {
		return nil, err
	}
	l := &listener{provider: p, id: id, address: netip.AddrPortFrom(address.Addr(), id.local.parse().Port()), incoming: incoming}
	l.iwarp = slices.ContainsFunc(contextsOf(id), func(c *cContext) bool { return c.device.transport == transportIWARP })
	p.mu.Lock()
	p.listeners[id] = l
	p.mu.Unlock()
	if err := lib.listen.Check(addressOf(id), listenBacklog); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *listener) Address() netip.AddrPort { return l.address }
func (l *listener) HoldsTCPPort() bool      { return l.iwarp }
func (l *listener) Close()                  { l.close.Do(func() { l.provider.destroyID(l.id) }) }

// Dial draws again while the connection manager picks a port that TCP has. An iWARP connection needs that
// port too, and would fail only after its queues were built.
func (p *provider) Dial(ctx context.Context, local netip.Addr, remote netip.AddrPort) (rdma.Link, error) {
	for draws := 1; ; draws++ {
		l, err := p.resolve(ctx, local, remote)
		if err != nil {
			return nil, err
		}
		if l.id.verbs.device.transport != transportIWARP || draws == maxPortDraws || !takenByTCP(l.local) {
			return l, nil
		}
		l.Close()
	}
}

// takenByTCP also counts a connection that has ended and still lingers.
func takenByTCP(address netip.AddrPort) bool {
	raw := sockaddr(address)
	fd, err := unix.Socket(int(binary.NativeEndian.Uint16(raw[:])), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(raw)), uintptr(len(raw)))
	return errno == unix.EADDRINUSE
}

func (p *provider) resolve(ctx context.Context, local netip.Addr, remote netip.AddrPort) (*link, error) {
	id, err := p.newID()
	if err != nil {
		return nil, err
	}
	l := p.newLink(id)
	if err := l.resolve(ctx, local, remote); err != nil {
		l.Close()
		if errors.Is(err, unix.ENODEV) {
			err = rdma.ErrNoDevice
		}
		return nil, fmt.Errorf("no RDMA route to %s: %w", remote.Addr(), err)
	}
	return l, nil
}

// sockaddr returns nil for the zero address.
func sockaddr(address netip.AddrPort) *cSockaddr {
	if !address.Addr().IsValid() {
		return nil
	}
	s := new(cSockaddr)
	binary.BigEndian.PutUint16(s[2:], address.Port())
	if address.Addr().Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		copy(s[4:], address.Addr().AsSlice())
		return s
	}
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
	copy(s[8:], address.Addr().AsSlice())
	if zone, err := net.InterfaceByName(address.Addr().Zone()); err == nil {
		binary.NativeEndian.PutUint32(s[24:], uint32(zone.Index))
	}
	return s
}

func (s *cSockaddr) parse() netip.AddrPort {
	address := netip.AddrFrom16([16]byte(s[8:])).Unmap()
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		address = netip.AddrFrom4([4]byte(s[4:]))
	}
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(s[2:]))
}
