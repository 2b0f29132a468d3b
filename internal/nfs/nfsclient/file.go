package nfsclient

import (
	"errors"
	"io"
	"io/fs"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// ErrWritesLost says that what was written to a File since its last successful Sync must be written again.
var ErrWritesLost = errors.New("the server has restarted or failed, and may have lost recent writes")

// File is an open file or folder of an FS. ReadAt, WriteAt and Sync are safe for concurrent use.
type File struct {
	fs   *FS
	name string
	node
	closed atomic.Bool

	offset  int64
	listing listing
	listed  []*fileInfo

	syncing  sync.RWMutex // read-held by writes
	mu       sync.Mutex
	unsynced verifiers
}

func (f *File) call(c *command) error {
	if f.closed.Load() {
		return fs.ErrClosed
	}
	return f.fs.call(c)
}

// Close ends the use of the file. It does not Sync.
func (f *File) Close() error {
	f.closed.Store(true)
	return nil
}

// Stat implements fs.File.
func (f *File) Stat() (fs.FileInfo, error) {
	a, err := caller(f.call).getAttr(f.handle)
	if err != nil {
		return nil, pathError("stat", f.name, err)
	}
	return &fileInfo{path.Base(f.name), a}, nil
}

// Read implements io.Reader.
func (f *File) Read(p []byte) (int, error) {
	n, err := f.ReadAt(p, f.offset)
	if f.offset += int64(n); n > 0 && errors.Is(err, io.EOF) {
		err = nil
	}
	return n, err
}

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(p []byte, offset int64) (done int, err error) {
	if offset < 0 {
		return 0, pathError("read", f.name, fs.ErrInvalid)
	}
	for done < len(p) {
		n, end, err := caller(f.call).read(f.handle, p[done:min(len(p), done+f.fs.maxTransfer)], offset+int64(done))
		if done += n; err != nil {
			return done, pathError("read", f.name, err)
		} else if end && done < len(p) {
			return done, io.EOF
		}
	}
	return done, nil
}

// Seek implements io.Seeker.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	switch whence {
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		info, err := f.Stat()
		if err != nil {
			return 0, err
		}
		offset += info.Size()
	}
	if offset < 0 {
		return 0, pathError("seek", f.name, fs.ErrInvalid)
	}
	f.offset = offset
	return offset, nil
}

// WriteAt implements io.WriterAt. The data is safe only once Sync has succeeded.
func (f *File) WriteAt(p []byte, offset int64) (done int, err error) {
	if offset < 0 {
		return 0, pathError("write", f.name, fs.ErrInvalid)
	}
	f.syncing.RLock()
	defer f.syncing.RUnlock()
	for done < len(p) {
		n, verifier, err := caller(f.call).write(f.handle, p[done:min(len(p), done+f.fs.maxTransfer)], offset+int64(done))
		if err != nil {
			return done, pathError("write", f.name, err)
		}
		done += n
		f.mu.Lock()
		f.unsynced.add(verifier)
		f.mu.Unlock()
	}
	return done, nil
}

// Sync makes all writes durable. Once it has failed with writes outstanding, it goes on failing with
// ErrWritesLost: open the file anew, and write them again.
func (f *File) Sync() error {
	f.syncing.Lock()
	defer f.syncing.Unlock()
	if !f.unsynced.any {
		return nil
	}
	verifier, err := caller(f.call).commit(f.handle)
	switch f.unsynced.add(verifier); {
	case err != nil:
		f.unsynced.differ = true
	case f.unsynced.differ:
		err = ErrWritesLost
	default:
		f.unsynced = verifiers{}
	}
	return pathError("sync", f.name, err)
}

// Truncate sets the file's size, durably.
func (f *File) Truncate(size int64) error {
	return pathError("truncate", f.name, caller(f.call).setAttr(f.handle, nfs.Settings{SetSize: true, Size: uint64(size)}))
}

// ReadDir implements fs.ReadDirFile.
func (f *File) ReadDir(count int) (entries []fs.DirEntry, err error) {
	if f.Type != nfs.Directory {
		return nil, pathError("readdir", f.name, unix.ENOTDIR)
	}
	for count <= 0 || len(entries) < count {
		if len(f.listed) > 0 {
			entries, f.listed = append(entries, fs.FileInfoToDirEntry(f.listed[0])), f.listed[1:]
		} else if f.listing.end {
			break
		} else if f.listed, err = caller(f.call).list(f.handle, &f.listing); err != nil {
			return entries, pathError("readdir", f.name, err)
		}
	}
	if count > 0 && len(entries) == 0 {
		return nil, io.EOF
	}
	return entries, nil
}

type fileInfo struct {
	name       string
	attributes nfs.Attributes
}

func (i *fileInfo) Name() string { return i.name }
func (i *fileInfo) Size() int64  { return int64(i.attributes.Size) }
func (i *fileInfo) IsDir() bool  { return i.attributes.Type == nfs.Directory }
func (*fileInfo) Sys() any       { return nil }

func (i *fileInfo) ModTime() time.Time {
	return time.Unix(int64(i.attributes.Modified.Seconds), int64(i.attributes.Modified.Nanoseconds))
}

var modeTypes = [...]fs.FileMode{
	nfs.Directory: fs.ModeDir, nfs.BlockDevice: fs.ModeDevice, nfs.CharDevice: fs.ModeDevice | fs.ModeCharDevice,
	nfs.SymbolicLink: fs.ModeSymlink, nfs.Socket: fs.ModeSocket, nfs.Pipe: fs.ModeNamedPipe,
}

func (i *fileInfo) Mode() fs.FileMode {
	mode := modeTypes[i.attributes.Type] | fs.FileMode(i.attributes.Mode).Perm()
	for bit, flag := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if i.attributes.Mode&(unix.S_ISVTX<<bit) != 0 {
			mode |= flag
		}
	}
	return mode
}
