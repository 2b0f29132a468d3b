package millrace

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/millrace-storage/millrace/internal/initiator"
)

// Errors to test for with errors.Is. An operation that the server lacks gives errors.ErrUnsupported.
var (
	ErrClosed       = initiator.ErrClosed
	ErrDisconnected = initiator.ErrDisconnected
	ErrOutOfRange   = initiator.ErrOutOfRange
	ErrInvalid      = initiator.ErrInvalid
	ErrReadOnly     = initiator.ErrReadOnly
	ErrMiscompare   = initiator.ErrMiscompare
	ErrReserved     = initiator.ErrReserved
	ErrNoSpace      = initiator.ErrNoSpace
	ErrNotFound     = initiator.ErrNotFound
	ErrDenied       = initiator.ErrDenied
)

// Info describes an open volume: Name, ID, Size, BlockSize, ReadOnly, and the limits of one Request.
type Info = initiator.Info

// Device is an open volume. It is safe for concurrent use. While its server is unreachable, calls wait and
// it reconnects, for up to the URL's reconnect_timeout.
//
// When a context ends, the call returns at once and its slice is free. A write may then still happen, but
// before any later write through these methods.
type Device struct {
	*openVolume
	urgent bool
}

// openVolume is what a device shares with its HighPriority twin.
type openVolume struct {
	client    *Client
	location  *location
	session   *initiator.Session
	patching  chan struct{} // held by the write of a partial block, since two may share one
	closeOnce sync.Once
}

// Info returns what the server last said of the volume.
func (d *Device) Info() Info { return d.session.Info() }

// Size returns the volume's size in bytes.
func (d *Device) Size() int64 { return d.session.Info().Size }

// HighPriority returns the same device, except that its calls go to a poll queue, where the caller reaps
// its own completion without sleeping. Without poll queues (nr_poll_queues in the URL) nothing changes.
func (d *Device) HighPriority() *Device { return &Device{d.openVolume, true} }

func (d *Device) do(ctx context.Context, r Request) error { return d.session.Do(ctx, &r, d.urgent) }

// ReadAt implements io.ReaderAt, for any offset and length.
func (d *Device) ReadAt(p []byte, offset int64) (int, error) {
	return d.ReadAtContext(context.Background(), p, offset)
}

// WriteAt implements io.WriterAt, for any offset and length. A partial block is read, changed and written
// back. A write that would pass the end writes nothing.
func (d *Device) WriteAt(p []byte, offset int64) (int, error) {
	return d.WriteAtContext(context.Background(), p, offset)
}

// ReadAtContext is ReadAt with a context. One that can end costs a copy of the data.
func (d *Device) ReadAtContext(ctx context.Context, p []byte, offset int64) (int, error) {
	info := d.Info()
	if offset < 0 {
		return 0, ErrOutOfRange
	}
	n, err := d.transfer(ctx, Read, p[:min(int64(len(p)), max(info.Size-offset, 0))], offset, info.BlockSize)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAtContext is WriteAt with a context. One that can end costs a copy of the data.
func (d *Device) WriteAtContext(ctx context.Context, p []byte, offset int64) (int, error) {
	info := d.Info()
	if offset < 0 || !info.Extensible && int64(len(p)) > info.Size-offset {
		return 0, ErrOutOfRange
	}
	return d.transfer(ctx, Write, p, offset, info.BlockSize)
}

// transfer moves a partial first block, the whole blocks, and a partial last block.
func (d *Device) transfer(ctx context.Context, op Op, p []byte, offset int64, blockSize int) (done int, err error) {
	for done < len(p) {
		rest, at := p[done:], offset+int64(done)
		within := int(at) & (blockSize - 1)
		n := len(rest) &^ (blockSize - 1)
		if within == 0 && n > 0 {
			err = d.do(ctx, Request{Op: op, Offset: at, Data: rest[:n]})
		} else {
			n = min(len(rest), blockSize-within)
			err = d.patch(ctx, op, rest[:n], at-int64(within), within, blockSize)
		}
		if err != nil {
			return done, err
		}
		done += n
	}
	return done, nil
}

func (d *Device) patch(ctx context.Context, op Op, p []byte, start int64, within, blockSize int) error {
	if op == Write {
		select {
		case d.patching <- struct{}{}:
			defer func() { <-d.patching }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	block := make([]byte, blockSize)
	if err := d.do(ctx, Request{Op: Read, Offset: start, Data: block}); err != nil {
		return err
	}
	if op == Read {
		copy(p, block[within:])
		return nil
	}
	copy(block[within:], p)
	return d.do(ctx, Request{Op: Write, Offset: start, Data: block})
}

// Flush makes every write that has returned durable.
func (d *Device) Flush(ctx context.Context) error { return d.do(ctx, Request{Op: Flush}) }

// Discard tells the server that a range of whole blocks is no longer needed. What it then holds is up to the server.
func (d *Device) Discard(ctx context.Context, offset, length int64) error {
	if err := d.checkRange(offset, length); err != nil || length == 0 {
		return err
	}
	return d.do(ctx, Request{Op: Discard, Offset: offset, Length: length})
}

// WriteZeroes makes a range of whole blocks read as zeros, and frees its storage where the server can.
func (d *Device) WriteZeroes(ctx context.Context, offset, length int64) error {
	if err := d.checkRange(offset, length); err != nil || length == 0 {
		return err
	}
	err := d.do(ctx, Request{Op: WriteZeroes, Offset: offset, Length: length, Deallocate: true})
	if !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	zeros := make([]byte, min(length, 4<<20))
	for end := offset + length; offset < end; offset += int64(len(zeros)) {
		if _, err := d.WriteAtContext(ctx, zeros[:min(int64(len(zeros)), end-offset)], offset); err != nil {
			return err
		}
	}
	return nil
}

// checkRange refuses a bad range before any piece of it is sent.
func (d *Device) checkRange(offset, length int64) error {
	switch info := d.Info(); {
	case offset < 0 || length < 0 || length > info.Size-offset:
		return ErrOutOfRange
	case (offset|length)&int64(info.BlockSize-1) != 0:
		return ErrInvalid
	}
	return nil
}

// CompareAndWrite writes data if the whole blocks at offset equal expected, atomically against all hosts.
// Otherwise it writes nothing and returns ErrMiscompare.
func (d *Device) CompareAndWrite(ctx context.Context, expected, data []byte, offset int64) error {
	if len(expected) != len(data) {
		return ErrInvalid
	}
	return d.do(ctx, Request{Op: CompareAndWrite, Offset: offset, Data: slices.Concat(expected, data)})
}

// Path is one way to the server.
type Path struct {
	Address   string `json:"address"` // in the form that AddPath takes
	Connected bool   `json:"connected"`
}

// Paths lists the device's paths.
func (d *Device) Paths() (paths []Path) {
	for _, p := range d.session.Paths() {
		address := p.Route.Remote.String()
		if p.Route.Local.IsValid() {
			address = p.Route.Local.String() + "," + address
		}
		paths = append(paths, Path{address, p.Connected})
	}
	return paths
}

// AddPath connects to another address of the same server, given as [SOURCE,]HOST[:PORT], while I/O goes on.
func (d *Device) AddPath(ctx context.Context, address string) error {
	route, err := d.location.route(ctx, address)
	if err != nil {
		return err
	}
	return advise(d.session.AddPath(ctx, route))
}

// RemovePath closes a path other than the last. Its requests move to the others.
func (d *Device) RemovePath(ctx context.Context, address string) error {
	route, err := d.location.route(ctx, address)
	if err != nil {
		return err
	}
	return d.session.RemovePath(route)
}

// Close disconnects, and fails the requests in flight with ErrClosed. Call Flush first for durability.
func (d *Device) Close() error {
	d.closeOnce.Do(func() {
		d.session.Close()
		d.client.release()
	})
	return nil
}
