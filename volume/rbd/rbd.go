// Package rbd is a volume on a Ceph cluster, which several servers may serve at once. It loads librbd at run
// time, and so makes a program depend on glibc. Importing it also makes rbd:POOL/IMAGE a volume's Source:
//
//	import _ "github.com/millrace-storage/millrace/volume/rbd"
package rbd

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/optin"
	"github.com/millrace-storage/millrace/volume"
)

func init() {
	optin.OpenRBD = func(name string, readOnly bool) (optin.Storage, error) {
		return Open(name, Options{ReadOnly: readOnly})
	}
}

const (
	// These bound what librbd itself would wait for without end.
	openTimeout  = 30 * time.Second
	closeTimeout = 10 * time.Second
	// sizeInterval is how soon an image's new size is noticed.
	sizeInterval = 250 * time.Millisecond
)

// Options says how to open an image.
type Options struct {
	// Config is the path of ceph.conf. The default is Ceph's own: $CEPH_CONF, or /etc/ceph/ceph.conf.
	Config string
	// User is a Ceph user without its "client.". The default is $MILLRACE_CEPH_USER, or admin.
	User     string
	ReadOnly bool
}

// Image is an open image. It has no cache: a write that has returned is durable, and other clients see it.
type Image struct {
	cluster     *cluster
	pool, image handle
	id          string
	geometry    volume.Geometry
	transfers   transfers
	seat        seat

	size     atomic.Int64 // the largest seen
	shrunk   atomic.Bool
	onGrowth atomic.Pointer[func()]
	closing  chan struct{}
	closed   atomic.Bool
	upkeep   sync.WaitGroup
}

var _ interface {
	volume.Volume
	volume.Shared
	volume.Starter
	volume.Discarder
	volume.Zeroer
	volume.DurableWriter
	volume.Grower
	volume.Describer
} = (*Image)(nil)

// Open opens POOL/IMAGE or POOL/NAMESPACE/IMAGE.
func Open(name string, options Options) (*Image, error) {
	path := strings.Split(name, "/")
	if len(path) < 2 || len(path) > 3 || slices.Contains(path, "") || strings.ContainsAny(name, "@\x00") {
		return nil, fmt.Errorf("%q names no Ceph image: write rbd:POOL/IMAGE or rbd:POOL/NAMESPACE/IMAGE", name)
	}
	if err := load(); err != nil {
		return nil, err
	}
	m := &Image{closing: make(chan struct{})}
	opened := make(chan error, 1)
	go func() { opened <- m.open(path, options) }()
	select {
	case err := <-opened:
		if err != nil {
			_ = m.Close() // nothing was written
			return nil, fmt.Errorf("rbd:%s: %w", name, err)
		}
		return m, nil
	case <-time.After(openTimeout):
		go func() { _, _ = <-opened, m.Close() }()
		return nil, fmt.Errorf("rbd:%s: the cluster did not answer in %v: check it with ceph status", name, openTimeout)
	}
}

func (m *Image) open(path []string, options Options) (err error) {
	if m.cluster, err = acquireCluster(options); err != nil {
		return err
	}
	if err := check(lib.openPool(m.cluster.handle, path[0], &m.pool)); err != nil {
		return explain("pool", err)
	}
	if len(path) == 3 {
		lib.setNamespace(m.pool, path[1])
	}
	open := lib.open
	if options.ReadOnly {
		open = lib.openReadOnly
	}
	var image handle
	if err := check(open(m.pool, path[len(path)-1], &image, nil)); err != nil {
		return explain("image", err)
	}
	m.image = image
	if m.id, err = readText(func(p []byte) int32 { return lib.imageID(m.image, p, len(p)) }); err != nil {
		return fmt.Errorf("the image has no id (%w): convert it to format 2", err)
	}
	var stripe int64
	if err := errors.Join(m.refuseCaches(), m.readSize(), check(lib.stripeUnit(m.image, &stripe))); err != nil {
		return err
	}
	if stripe%4096 != 0 {
		return fmt.Errorf("its stripe unit of %d bytes would split blocks: use a multiple of 4096", stripe)
	}
	m.geometry = volume.Geometry{PhysicalBlockSize: 4096, ReadOnly: options.ReadOnly, DiscardZeroes: true}
	if err := m.seat.claim(m.pool, m.id, options.ReadOnly); err != nil {
		return err
	}
	m.repeat(seatLease/4, m.seat.renew)
	if !options.ReadOnly { // librbd tells a read-only client of no change
		m.repeat(sizeInterval, func() { _ = m.readSize() }) // I/O reports a failure
	}
	return m.transfers.start(m.image)
}

func explain(what string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("the cluster has no such %s", what)
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return fmt.Errorf("this Ceph user may not open the %s: give it 'profile rbd' on the pool", what)
	}
	return fmt.Errorf("cannot open the %s: %w", what, err)
}

// refuseCaches looks at the settings of the image and its pool, which override a client's own.
func (m *Image) refuseCaches() error {
	for option, safe := range cacheOptions {
		read := func(get func(handle, string, []byte, *int) int32, owner handle) (string, error) {
			return readText(func(p []byte) int32 { return get(owner, "conf_"+option, p, new(len(p))) })
		}
		value, err := read(lib.imageMetadata, m.image)
		if errors.Is(err, unix.ENOENT) {
			value, err = read(lib.poolMetadata, m.pool)
		}
		if err == nil && value != safe {
			return fmt.Errorf("the image or its pool sets %s, and a cache would lose writes when a gateway fails: run rbd config image set POOL/IMAGE %[1]s %s", option, safe)
		}
	}
	return nil
}

// repeat calls f at intervals until Close.
func (m *Image) repeat(interval time.Duration, f func()) {
	m.upkeep.Go(func() {
		for {
			select {
			case <-m.closing:
				return
			case <-time.After(interval):
				f()
			}
		}
	})
}

// Close closes an image that has no I/O under way. If the cluster does not answer, that goes on after the call.
// A second call does nothing.
func (m *Image) Close() error {
	if m.closed.Swap(true) {
		return nil
	}
	closed := make(chan error, 1)
	go func() { closed <- m.close() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(closeTimeout):
		return errors.New("the Ceph cluster does not answer, but has every write that was acknowledged")
	}
}

func (m *Image) close() (err error) {
	close(m.closing)
	m.upkeep.Wait()
	if m.image != 0 {
		m.seat.leave()
		err = check(lib.close(m.image))
		m.transfers.close()
	}
	if m.pool != 0 {
		lib.closePool(m.pool)
	}
	if m.cluster != nil {
		m.cluster.release()
	}
	return err
}

// Geometry implements volume.Describer.
func (m *Image) Geometry() volume.Geometry { return m.geometry }

// Identity implements volume.Shared. An image that is removed and made again is another.
func (m *Image) Identity() string {
	return fmt.Sprintf("rbd:%s/%d/%s", m.cluster.id, lib.poolID(m.pool), m.id)
}

// Seat implements volume.Shared.
func (m *Image) Seat() (int, int) { return int(m.seat.number.Load()), seats }

// OnGrowth implements volume.Shared.
func (m *Image) OnGrowth(f func()) { m.onGrowth.Store(&f) }

// Size implements volume.Volume.
func (m *Image) Size() int64 { return m.size.Load() }

func (m *Image) readSize() error {
	known, size := m.Size(), int64(0)
	if err := check(lib.size(m.image, &size)); err != nil {
		return err
	}
	if size < known {
		m.shrunk.Store(true)
	}
	for ; known < size; known = m.Size() {
		if grown := m.onGrowth.Load(); m.size.CompareAndSwap(known, size) && grown != nil {
			(*grown)()
		}
	}
	return nil
}

// Grow implements volume.Grower.
func (m *Image) Grow(size int64) error {
	if err := m.readSize(); err != nil || size <= m.Size() {
		return err
	}
	// If another gateway has just grown it further, librbd refuses to shrink it.
	err := check(lib.resize(m.image, size, false, lib.ignoreProgress, 0))
	if again := m.readSize(); size <= m.Size() || err == nil {
		return again
	}
	return err
}
