package millrace

import (
	"context"
	"fmt"
	"io/fs"

	"github.com/millrace-storage/millrace/internal/nfs/nfsclient"
)

// FS is a folder on an NFS server, as an fs.FS, fs.StatFS and fs.ReadLinkFS. It can also change it:
//
//	Create(name, perm) (*File, error)   a new, empty file
//	Mkdir(name, perm), Symlink(target, name), Chmod(name, perm), Rename(from, to), Remove(name)
//
// It caches nothing, and is safe for concurrent use. Names may hold any bytes, not only UTF-8. Symbolic links are
// followed, but never out of the folder. While the server is unreachable, calls wait as those of a Device do.
type FS struct {
	*remoteFS
	device *Device
}

type remoteFS = nfsclient.FS

// File is what an FS opens: an fs.ReadDirFile, io.ReaderAt, io.WriterAt and io.Seeker, with Truncate and Sync.
// What is written is safe only once Sync has succeeded.
type File = nfsclient.File

// ErrWritesLost is Sync's answer when the server may have lost what was written to a File. Open the file anew, and
// write that again. A Device does so by itself.
var ErrWritesLost = nfsclient.ErrWritesLost

var _ interface {
	fs.StatFS
	fs.ReadLinkFS
} = (*FS)(nil)

// OpenFS connects to the folder at an nfs:// or nfs+rdma:// URL. The context bounds only the connecting.
func OpenFS(ctx context.Context, url string) (*FS, error) { return defaultClient.OpenFS(ctx, url) }

// OpenFS connects to the folder at an nfs:// or nfs+rdma:// URL. The context bounds only the connecting.
func (c *Client) OpenFS(ctx context.Context, url string) (*FS, error) {
	device, err := c.Open(ctx, url)
	if err != nil {
		return nil, err
	}
	remote, err := nfsclient.NewFS(device.session)
	if err != nil {
		_ = device.Close() // it never fails
		return nil, fmt.Errorf("cannot open %s as a folder: %w", device.location.display, err)
	}
	return &FS{remote, device}, nil
}

// Close disconnects, and fails the calls under way with ErrClosed.
func (f *FS) Close() error { return f.device.Close() }
