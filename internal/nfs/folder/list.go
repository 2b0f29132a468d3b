package folder

import (
	"bytes"
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// Entry is one name in a listing.
type Entry struct {
	Name   string
	FileID uint64
	// Cookie continues the listing after this entry. It is the file system's own position, which other
	// entries' coming and going does not move.
	Cookie uint64
	// Attributes and Handle are set only where they were asked for and could be had.
	Attributes nfs.Attributes
	Handle     Handle

	kind uint8
}

// readEntries parses struct linux_dirent64 until yield returns false or the folder ends.
func readEntries(fd int, buffer []byte, yield func(*Entry) bool) error {
	var e Entry
	for {
		n, err := unix.Getdents(fd, buffer)
		if n <= 0 {
			return err
		}
		for p := buffer[:n]; len(p) > 0; p = p[binary.NativeEndian.Uint16(p[16:]):] {
			name, _, _ := bytes.Cut(p[19:], []byte{0})
			e = Entry{Name: string(name), FileID: binary.NativeEndian.Uint64(p), Cookie: binary.NativeEndian.Uint64(p[8:]), kind: p[18]}
			if !yield(&e) {
				return nil
			}
		}
	}
}

// List passes on the entries after a cookie until yield returns false, and reports whether it reached the end.
func (n *Node) List(c *Caller, cookie uint64, detailed bool, yield func(*Entry) bool) (end bool, err error) {
	if err := n.enter(c, ".", mayRead); err != nil {
		return false, err
	}
	fd, err := unix.Open(procPath(n.fd), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)
	if _, err := unix.Seek(fd, int64(cookie), 0); err != nil {
		return false, nfs.BadCookie
	}
	detailed, end = detailed && c.may(&n.Attributes, mayExecute), true
	var buffer [16 << 10]byte
	err = readEntries(fd, buffer[:], func(e *Entry) bool {
		if e.Name == ".." {
			e.FileID = n.parent
		} else if detailed && e.Name != "." {
			n.describe(e)
		}
		end = yield(e)
		return end
	})
	return end, err
}

// describe leaves an entry bare if it has just been replaced, or is a mount point.
func (n *Node) describe(e *Entry) {
	f := n.folder
	var st unix.Stat_t
	if unix.Fstatat(n.fd, e.Name, &st, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT) != nil || st.Ino != e.FileID {
		return
	}
	if generation, err := f.generation(n.fd, e.Name); err == nil && f.convert(&st, &e.Attributes) == nil {
		e.Handle = f.handleOf(identity{st.Ino, generation})
		f.places.note(st.Ino, place{n.id.inode, e.Name}, e.Attributes.Type == nfs.Directory, false)
	}
}
