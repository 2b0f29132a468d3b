// Package target is what every protocol's server shares: the catalog of exports and the hosts attached to
// them, and the disk, which checks, orders and runs operations on a volume.
package target

import (
	"cmp"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/state"
	"github.com/millrace-storage/millrace/volume"
)

// identitySpace is the namespace of derived identifiers. Hosts store them, so it never changes.
var identitySpace = uuid.MustParse("6d696c6c-7261-4365-8000-000000000001")

// DeriveID returns the identifier of a named thing on a server, the same after any restart.
func DeriveID(server, name string) uuid.UUID {
	return uuid.NewSHA1(identitySpace, []byte(server+"\x00"+name))
}

// DiskOptions says how a volume is served.
type DiskOptions struct {
	BlockSize int // default: the volume's, or 512
	ReadOnly  bool
}

// Disk is a volume as hosts see it. Its exported fields never change.
type Disk struct {
	Name string
	ID   uuid.UUID
	volume.Geometry
	BlockShift int
	CanDiscard bool
	// Shared is nil unless other gateways may serve the volume too. Then a protocol offers no reservations
	// (Reserve fails with ErrShared), and compare-and-write of only one block.
	Shared volume.Shared

	volume     volume.Volume
	giving     *giving
	mapper     volume.Mapper
	starter    volume.Starter
	reapers    sync.Map // of a starter: a *reaper for each *engine.Vector
	fd         int      // for io_uring, or -1
	alignment  int64
	size       atomic.Int64
	closed     atomic.Bool
	cutOff     atomic.Bool // see volume.ErrCutOff
	ranges     rangeLock
	workers    Workers
	catalog    *Catalog
	state      state.Dir // empty if reservations cannot outlive the process
	reserved   atomic.Pointer[reservation.State]
	flushMu    sync.Mutex
	flushes    atomic.Uint64 // started so far
	flushError error
}

// NewDisk prepares a volume for serving. The volume stays the caller's to close, after the disk.
func (c *Catalog) NewDisk(name string, v volume.Volume, options DiskOptions) (*Disk, error) {
	d := &Disk{Name: name, ID: DeriveID(c.Server, name), Geometry: volume.GeometryOf(v), volume: v, fd: -1, catalog: c, state: c.State}
	smallest := max(d.BlockSize, 512)
	d.BlockSize = cmp.Or(options.BlockSize, smallest)
	if d.BlockSize < smallest || d.BlockSize > 64<<10 || bits.OnesCount(uint(d.BlockSize)) != 1 {
		return nil, fmt.Errorf("volume %s cannot have %d-byte blocks: choose a power of two from %d to 65536", name, d.BlockSize, smallest)
	}
	if size := v.Size(); size < int64(d.BlockSize) {
		return nil, fmt.Errorf("volume %s has %d bytes, less than one block: enlarge it first, as with truncate -s 1G", name, size)
	} else if tail := size % int64(d.BlockSize); tail != 0 {
		// Serving the whole blocks alone would make every copy of the volume silently short.
		return nil, fmt.Errorf("volume %s has %d bytes, not a whole number of %d-byte blocks: pad it first, as with truncate -s %%%d", name, size, d.BlockSize, d.BlockSize)
	}
	d.BlockShift = bits.TrailingZeros(uint(d.BlockSize))
	d.PhysicalBlockSize = max(d.PhysicalBlockSize, d.BlockSize)
	d.ReadOnly = d.ReadOnly || options.ReadOnly
	d.size.Store(v.Size())
	if d.Ephemeral {
		d.ID, d.state = uuid.New(), ""
	}
	_, d.CanDiscard = v.(volume.Discarder)
	d.mapper, _ = v.(volume.Mapper)
	d.giving = newGiving(v)
	d.starter, _ = v.(volume.Starter)
	if d.Shared, _ = v.(volume.Shared); d.Shared != nil {
		d.ID, d.state = DeriveID(c.Server, name+"\x00"+d.Shared.Identity()), ""
		d.Shared.OnGrowth(func() { d.Adopt(v.Size()) })
	}
	if described, ok := v.(volume.Descriptor); ok {
		fd, alignment := described.Descriptor()
		d.fd, d.alignment = fd, int64(alignment)
	}
	return d, d.loadReservations()
}

// Size returns the size in bytes, a whole number of blocks. Any goroutine may call it.
func (d *Disk) Size() int64 { return d.size.Load() }

// Blocks returns the size in blocks.
func (d *Disk) Blocks() uint64 { return uint64(d.Size()) >> d.BlockShift }

// Span turns a peer's block range into bytes, without overflow.
func (d *Disk) Span(block, count uint64) (offset, length int64, err error) {
	if blocks := d.Blocks(); block > blocks || count > blocks-block {
		return 0, 0, ErrOutOfRange
	}
	return int64(block << d.BlockShift), int64(count << d.BlockShift), nil
}

// Measure grows the volume to size, or with 0 asks what size it has now. Hosts see no change before Adopt.
func (d *Disk) Measure(size int64) (int64, error) {
	if size != 0 && size < d.Size() {
		return 0, fmt.Errorf("volume %s cannot shrink from %d to %d bytes: hosts may have data there", d.Name, d.Size(), size)
	}
	if grower, ok := d.volume.(volume.Grower); ok {
		if err := grower.Grow(max(size, d.volume.Size())); err != nil {
			return 0, fmt.Errorf("volume %s: %w", d.Name, err)
		}
	}
	actual := d.volume.Size()
	if wanted := max(size, d.Size()); actual < wanted {
		return 0, fmt.Errorf("volume %s has %d bytes, not %d, and cannot be grown from here", d.Name, actual, wanted)
	}
	return actual, nil
}

// Adopt takes a size that the volume has. If that is larger it tells the hosts, and reports true.
func (d *Disk) Adopt(size int64) bool {
	size &^= int64(d.BlockSize - 1)
	for before := d.Size(); before < size; before = d.Size() {
		if d.size.CompareAndSwap(before, size) {
			d.catalog.Announce(Change{Kind: Resized, Disk: d}, nil)
			return true
		}
	}
	return false
}

// Resize is Measure and Adopt.
func (d *Disk) Resize(size int64) error {
	size, err := d.Measure(size)
	d.Adopt(size)
	return err
}

// flush makes finished writes durable. Flushes run one at a time, since the kernel reports a failure to
// only one of several, and one failure is final: the data that it lost is not coming back.
func (d *Disk) flush() error {
	arrival := d.flushes.Load()
	d.flushMu.Lock()
	defer d.flushMu.Unlock()
	if d.flushError == nil && d.flushes.Load() == arrival { // otherwise a later flush has covered this one
		d.flushes.Add(1)
		d.flushError = errPanicked
		d.flushError = d.volume.Flush()
	}
	return d.flushError
}

// Close refuses further operations, waits for those under way however long they take, and flushes.
func (d *Disk) Close() error {
	d.closed.Store(true)
	granted := make(chan struct{})
	if !d.ranges.acquire(&rangeHolder{span: wholeDisk, granted: reactor.Func(func() { close(granted) })}) {
		<-granted
	}
	d.ranges.release(wholeDisk)
	if d.workers.Stop(); d.ReadOnly {
		return nil
	}
	if err := d.flush(); err != nil {
		return fmt.Errorf("volume %s could not be flushed: %w", d.Name, err)
	}
	return nil
}
