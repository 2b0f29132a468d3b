package engine

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/rdma"
)

// Realm is the memory that one peer may address: a protection domain on each device, and buffer pools in
// it. Connections without one share the engine's, where peers can address nothing. Use it off the loops.
type Realm struct {
	engine     *Engine
	poolAccess rdma.Access
	peer       netip.Addr // set if the engine made it for that peer
	references atomic.Int32

	mu      sync.Mutex
	domains map[rdma.Device]rdma.Domain
	pools   map[poolKey]*pool
	cleanup []func()
}

type poolKey struct {
	vector *Vector
	device rdma.Device
}

// NewRealm makes a realm whose pooled buffers have the given access on cards. It lasts until Release has
// been called and its connections and their buffers are gone.
func (e *Engine) NewRealm(poolAccess rdma.Access) *Realm {
	r := &Realm{engine: e, poolAccess: poolAccess, domains: map[rdma.Device]rdma.Domain{}, pools: map[poolKey]*pool{}}
	r.references.Store(1)
	return r
}

// realmFor returns a held realm for a connection that asked for none.
func (e *Engine) realmFor(caps rdma.Caps, peer netip.Addr) *Realm {
	if !caps.ExposesReadSinks {
		return e.shared.hold()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if r := e.peerRealms[peer]; r != nil {
		return r.hold()
	}
	r := e.NewRealm(rdma.RemoteWrite)
	r.peer, e.peerRealms[peer] = peer, r
	return r
}

func (r *Realm) hold() *Realm {
	r.references.Add(1)
	return r
}

func (r *Realm) domain(device rdma.Device) (rdma.Domain, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.domains[device] == nil {
		domain, err := device.NewDomain()
		if err != nil {
			return nil, err
		}
		r.domains[device] = domain
	}
	return r.domains[device], nil
}

// pool returns the buffers for a vector's connections on a device.
func (r *Realm) pool(v *Vector, device rdma.Device, domain rdma.Domain) *pool {
	if device.Caps().Software {
		return v.buffers
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	key := poolKey{v, device}
	if r.pools[key] == nil {
		r.pools[key] = newPool(v, r, domain)
	}
	return r.pools[key]
}

// Register makes off-heap memory addressable by the realm's connections on a device. The caller closes the
// region after those connections, and before Release, or leaves that to AtEnd.
func (r *Realm) Register(device rdma.Device, memory []byte, access rdma.Access) (rdma.Region, error) {
	domain, err := r.domain(device)
	if err != nil {
		return nil, err
	}
	return domain.Register(memory, access)
}

// AtEnd runs f when the realm ends, before its domains are closed. Later functions run first.
func (r *Realm) AtEnd(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cleanup = append(r.cleanup, f)
}

// Release gives up the creator's hold.
func (r *Realm) Release() {
	r.engine.mu.Lock()
	last := r.references.Add(-1) == 0
	if last {
		delete(r.engine.peerRealms, r.peer)
	}
	r.engine.mu.Unlock()
	if !last {
		return
	}
	for _, f := range slices.Backward(r.cleanup) {
		f()
	}
	for _, p := range r.pools {
		p.free()
	}
	for _, domain := range r.domains {
		domain.Close()
	}
}
