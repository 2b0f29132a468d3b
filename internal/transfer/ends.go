package transfer

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/file"
)

func openSource(ctx context.Context, client *millrace.Client, name string) (source, error) {
	if millrace.IsURL(name) {
		return client.Open(ctx, name)
	}
	return file.Open(name, file.Options{ReadOnly: true})
}

func openSink(ctx context.Context, client *millrace.Client, name, from string, size int64, force bool) (sink, error) {
	if !millrace.IsURL(name) {
		return openLocalSink(name, from, size, force)
	}
	device, err := client.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	if err := checkOverwrite(device.Size(), size, device.Info().ReadOnly, force); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return deviceSink{device}, nil
}

func checkOverwrite(room, size int64, readOnly, force bool) error {
	switch {
	case readOnly:
		return millrace.ErrReadOnly
	case size > room:
		return fmt.Errorf("the source has %d bytes, but the destination only %d: nothing was written", size, room)
	case !force:
		return errors.New("this would overwrite the volume's data: add --force if you mean to")
	}
	return nil
}

type deviceSink struct{ *millrace.Device }

func (d deviceSink) zero(offset, length int64) error {
	return d.WriteZeroes(context.Background(), offset, length)
}

func (d deviceSink) commit(ctx context.Context) error { return d.Flush(ctx) }

type blockSink struct{ *file.File }

func (b blockSink) zero(offset, length int64) error {
	return volume.WriteZeroes(b.File, offset, length, true)
}
func (b blockSink) commit(context.Context) error { return b.Flush() }

func openLocalSink(name, from string, size int64, force bool) (sink, error) {
	if isFolder(name) {
		name = filepath.Join(name, baseName(from))
	} else if strings.HasSuffix(name, "/") {
		return nil, fmt.Errorf("there is no folder %q: create it first", name)
	}
	return openLocalFile(name, size, 0o666, force)
}

func openLocalFile(name string, size int64, perm fs.FileMode, force bool) (sink, error) {
	info, err := os.Stat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return newFileSink(name, size, nil, perm)
	case err != nil:
		return nil, err
	case !force:
		return nil, fmt.Errorf("%q exists: add --force to overwrite it", name)
	}
	existing, err := file.Open(name, file.Options{}) // refuses what is served or mounted
	if err != nil {
		return nil, err
	}
	var out sink = blockSink{existing}
	if !info.Mode().IsRegular() {
		err = checkOverwrite(existing.Size(), size, existing.Geometry().ReadOnly, force)
	} else if name, err = filepath.EvalSymlinks(name); err == nil {
		out, err = newFileSink(name, size, existing, info.Mode().Perm())
	}
	if err != nil {
		return nil, errors.Join(err, existing.Close())
	}
	return out, nil
}

// fileSink writes beside its destination and renames at the end, so that a failed copy loses nothing.
type fileSink struct {
	*os.File
	name     string
	replaces *file.File // kept locked; or nil
}

func newFileSink(name string, size int64, replaces *file.File, mode fs.FileMode) (*fileSink, error) {
	draft, err := os.OpenFile(filepath.Join(filepath.Dir(name), draftPrefix+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return nil, fmt.Errorf("cannot write %q: %w: check its folder", name, errors.Unwrap(err))
	}
	f := &fileSink{File: draft, name: name}
	if err = draft.Truncate(size); err == nil && replaces != nil {
		err = draft.Chmod(mode)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	f.replaces = replaces
	return f, nil
}

// WriteAt skips whole pages of zeros, which then stay holes.
func (f *fileSink) WriteAt(p []byte, offset int64) (int, error) {
	const page = 4096
	for start := 0; start < len(p); {
		end := start
		for end < len(p) && !bytes.HasPrefix(p[end:], zeros[:page]) {
			end = min(end+page, len(p))
		}
		if _, err := f.File.WriteAt(p[start:end], offset+int64(start)); err != nil {
			return start, err
		}
		start = end + page
	}
	return len(p), nil
}

func (*fileSink) zero(_, _ int64) error { return nil }

func (f *fileSink) commit(context.Context) error {
	if err := f.Sync(); err != nil {
		return err
	}
	if _, err := os.Stat(f.name); err == nil && f.replaces == nil {
		return fmt.Errorf("%q appeared during the copy: add --force to overwrite it", f.name)
	}
	if err := os.Rename(f.Name(), f.name); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(f.name))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func (f *fileSink) Close() error {
	_ = os.Remove(f.Name()) // gone after a commit
	if f.replaces != nil {
		_ = f.replaces.Close() // nothing was written to it
	}
	return f.File.Close()
}
