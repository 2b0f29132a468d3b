package folder

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
)

// handleFormat is the first byte of a handle. Hosts keep handles across upgrades, so a format stays readable.
const handleFormat = 1

// Handle is a Tag, an inode number, its generation, and the signature of those two. It holds no path, so it
// survives a rename.
type Handle [40]byte

// Tag is the format and 56 bits of the hash of the export's name. It is also the file system's id.
type Tag uint64

// TagOf returns the tag of an export's handles.
func TagOf(name string) Tag {
	sum := sha256.Sum256([]byte(name))
	sum[0] = handleFormat
	return Tag(binary.BigEndian.Uint64(sum[:]))
}

// ParseHandle checks the form of a handle, but not its signature.
func ParseHandle(p []byte) (Handle, error) {
	if len(p) != len(Handle{}) || p[0] != handleFormat {
		return Handle{}, nfs.BadHandle
	}
	return Handle(p), nil
}

// Tag returns the export that the handle claims to be of.
func (h *Handle) Tag() Tag { return Tag(binary.BigEndian.Uint64(h[:])) }

func (h *Handle) identity() identity {
	return identity{binary.BigEndian.Uint64(h[8:]), binary.BigEndian.Uint64(h[16:])}
}

// identity tells a file from all that the file system has ever had.
type identity struct{ inode, generation uint64 }

func (id identity) append(p []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(p, id.inode), id.generation)
}

// newSigner returns the cipher of one export. An identity is one block, so its encryption is a sound MAC.
func newSigner(key []byte, name string, root identity) cipher.Block {
	mac := hmac.New(sha256.New, key)
	mac.Write(append(root.append(nil), name...))
	signer, _ := aes.NewCipher(mac.Sum(nil)) // fails only for a wrong length
	return signer
}

func (f *Folder) handleOf(id identity) (h Handle) {
	id.append(binary.BigEndian.AppendUint64(h[:0], uint64(f.tag)))
	f.signer.Encrypt(h[24:], h[8:24])
	return h
}

// Root returns the handle of the folder itself.
func (f *Folder) Root() Handle { return f.handleOf(f.rootID) }

func (f *Folder) verify(h *Handle) (identity, error) {
	if genuine := f.handleOf(h.identity()); !hmac.Equal(genuine[:], h[:]) {
		return identity{}, nfs.Stale
	}
	return h.identity(), nil
}

// generation tells the lives of an inode number apart: by the kernel's own handle, or else by the time of birth.
// An empty name means dir itself.
func (f *Folder) generation(dir int, name string) (uint64, error) {
	if f.numbered {
		return f.kernelGeneration(dir, name)
	}
	var st unix.Statx_t
	if err := unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &st); err != nil || st.Mask&unix.STATX_BTIME == 0 {
		return 0, err
	}
	return uint64(st.Btime.Sec)*1e9 + uint64(st.Btime.Nsec), nil
}

// atHandleFID is AT_HANDLE_FID, which asks for a handle that only identifies.
const atHandleFID = 0x200

// kernelGeneration is the FNV-1a hash of what name_to_handle_at returns.
func (f *Folder) kernelGeneration(dir int, name string) (uint64, error) {
	var path [nfs.MaxName + 1]byte
	copy(path[:nfs.MaxName], name)
	var mount int32
	handle := struct {
		length, kind uint32
		bytes        [128]byte
	}{length: 128}
	if _, _, errno := unix.Syscall6(unix.SYS_NAME_TO_HANDLE_AT, uintptr(dir), uintptr(unsafe.Pointer(&path)),
		uintptr(unsafe.Pointer(&handle)), uintptr(unsafe.Pointer(&mount)), unix.AT_EMPTY_PATH|f.handleFlags, 0); errno != 0 {
		return 0, errno
	}
	return fold(handle.bytes[:handle.length]), nil
}

func fold(p []byte) uint64 {
	sum := uint64(14695981039346656037)
	for _, b := range p {
		sum = (sum ^ uint64(b)) * 1099511628211
	}
	return sum
}
