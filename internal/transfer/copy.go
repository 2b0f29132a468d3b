// Package transfer copies between files, folders and volumes, and keeps holes.
package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/volume"
)

const (
	chunkSize = 1 << 20
	copiers   = 8
	// holeSize is the least run of zeros that stays a hole. It is a multiple of every block size.
	holeSize = 64 << 10
	// maxHole keeps the progress moving through a long hole.
	maxHole = 1 << 30
	// maxAttempts bounds the copies of one file to a server that keeps restarting.
	maxAttempts = 3
	// draftPrefix starts the name of a file until it is complete.
	draftPrefix = ".millrace-"
)

// Options says how to copy.
type Options struct {
	// Force allows overwriting a volume or an existing file.
	Force bool
	// Progress, if not nil, is called once with the total bytes. The function that it returns is told of
	// each piece done, from several goroutines.
	Progress func(total int64) func(bytes int64)
}

// source is what is read. It may be a volume.ExtentReporter.
type source interface {
	io.ReaderAt
	io.Closer
	Size() int64
}

// sink is what is written.
type sink interface {
	io.WriterAt
	// zero clears a range whose ends are multiples of holeSize.
	zero(offset, length int64) error
	// commit makes the copy durable and visible.
	commit(ctx context.Context) error
	// Close undoes what it can of a copy that was not committed.
	io.Closer
}

// Copy copies a file, a folder or a URL to another. A volume that is larger than the source keeps its tail.
func Copy(ctx context.Context, client *millrace.Client, from, to string, options Options) error {
	err := copyAny(ctx, client, from, to, options)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("the copy is incomplete: %w", context.Cause(ctx))
	}
	return err
}

func copyAny(ctx context.Context, client *millrace.Client, from, to string, options Options) error {
	folder, err := openSourceTree(ctx, client, from)
	if err != nil {
		return err
	}
	if folder != nil {
		defer folder.Close()
		out, name, err := openDestinationTree(ctx, client, to, from)
		if err != nil {
			return err
		}
		defer out.Close()
		return copyTree(ctx, folder, out, name, options)
	}
	in, err := openSource(ctx, client, from)
	if err != nil {
		return err
	}
	defer in.Close()
	open := func() (sink, error) { return openSink(ctx, client, to, from, in.Size(), options.Force) }
	if isNFS(to) {
		out, name, err := openRemoteDestination(ctx, client, to, from)
		if err != nil {
			return err
		}
		defer out.Close()
		open = func() (sink, error) { return out.create(name, in.Size(), permissionsOf(from), options.Force) }
	}
	progress := sync.OnceValue(func() func(int64) { return options.start(in.Size()) }) // so that a refusal shows no bar
	return copyFile(ctx, in, open, func(bytes int64) { progress()(bytes) })
}

// permissionsOf returns the permissions for a new copy of a source, where no umask applies.
func permissionsOf(from string) fs.FileMode {
	if info, err := os.Stat(from); err == nil && info.Mode().IsRegular() {
		return info.Mode().Perm()
	}
	return 0o600
}

func (o *Options) start(total int64) func(int64) {
	if o.Progress == nil {
		return func(int64) {}
	}
	return o.Progress(total)
}

// copyFile starts again if an NFS server may have lost a part.
func copyFile(ctx context.Context, in source, open func() (sink, error), progress func(int64)) (err error) {
	for range maxAttempts {
		if err = copyOnce(ctx, in, open, progress); !errors.Is(err, millrace.ErrWritesLost) {
			break
		}
		progress = func(int64) {}
	}
	return err
}

func copyOnce(ctx context.Context, in source, open func() (sink, error), progress func(int64)) error {
	out, err := open()
	if err != nil {
		return err
	}
	defer out.Close()
	// Closing a device fails the calls that wait for it.
	defer context.AfterFunc(ctx, func() { interrupt(in, out) })()
	if err := cmp.Or(copyBytes(ctx, in, out, progress), ctx.Err()); err != nil {
		return err
	}
	return out.commit(ctx)
}

func interrupt(in source, out sink) {
	if device, ok := in.(*millrace.Device); ok {
		_ = device.Close()
	}
	if device, ok := out.(deviceSink); ok {
		_ = device.Close()
	}
}

// piece is a run of the source: a hole, or at most chunkSize bytes that may hold data.
type piece struct {
	offset, length int64
	hole           bool
}

func copyBytes(ctx context.Context, in source, out sink, progress func(int64)) error {
	group, ctx := errgroup.WithContext(ctx)
	pieces := make(chan piece)
	for range min(copiers, in.Size()/chunkSize+1) {
		group.Go(func() error {
			buffer := make([]byte, min(chunkSize, in.Size()))
			for p := range pieces {
				if err := copyPiece(in, out, p, buffer); err != nil {
					return fmt.Errorf("the copy failed at byte %d: %w", p.offset, err)
				}
				progress(p.length)
			}
			return nil
		})
	}
	group.Go(func() error {
		defer close(pieces)
		return plan(ctx, in, pieces)
	})
	return group.Wait()
}

func plan(ctx context.Context, in source, pieces chan<- piece) error {
	extents, sparse := in.(volume.ExtentReporter)
	var dataEnd int64
	for offset, size := int64(0), in.Size(); offset < size; {
		p := piece{offset: offset, length: min(chunkSize, size-offset)}
		if sparse && offset >= dataEnd {
			length, hole, err := extents.Extent(offset)
			if err != nil {
				return err
			}
			if !hole {
				dataEnd = offset + length
			} else if length = min(length, maxHole, size-offset) &^ (holeSize - 1); length > 0 {
				p.length, p.hole = length, true
			}
		}
		select {
		case pieces <- p:
			offset += p.length
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

var zeros [holeSize]byte

func copyPiece(in source, out sink, p piece, buffer []byte) error {
	if p.hole {
		return out.zero(p.offset, p.length)
	}
	data := buffer[:p.length]
	if n, err := in.ReadAt(data, p.offset); n < len(data) {
		return err
	}
	isHole := func(at int) bool { return bytes.HasPrefix(data[at:], zeros[:]) }
	for start := 0; start < len(data); {
		hole, end := isHole(start), start+holeSize
		for end < len(data) && isHole(end) == hole {
			end += holeSize
		}
		var err error
		if end = min(end, len(data)); hole {
			err = out.zero(p.offset+int64(start), int64(end-start))
		} else {
			_, err = out.WriteAt(data[start:end], p.offset+int64(start))
		}
		if err != nil {
			return err
		}
		start = end
	}
	return nil
}
