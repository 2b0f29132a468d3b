// Package nfs holds the constants and codecs of NFS version 3 and its MOUNT protocol (RFC 1813).
package nfs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// The RPC programs. Both are at Version.
const (
	Program      = 100003
	MountProgram = 100005
	Version      = 3
)

// The procedures of Program.
const (
	Null = iota
	GetAttr
	SetAttr
	Lookup
	Access
	ReadLink
	Read
	Write
	Create
	MkDir
	Symlink
	MkNod
	Remove
	RmDir
	Rename
	Link
	ReadDir
	ReadDirPlus
	FSStat
	FSInfo
	PathConf
	Commit
)

// The procedures of MountProgram, after Null.
const (
	Mount = iota + 1
	MountDump
	Unmount
	UnmountAll
	MountExports
)

// Limits, in bytes.
const (
	MaxHandle    = 64
	MaxName      = 255
	MaxPath      = 4095
	MaxMountPath = 1024
)

// How durable a WRITE is when it is answered.
const (
	Unstable = iota
	DataSync
	FileSync
)

// How CREATE treats a name that exists.
const (
	Unchecked = iota
	Guarded
	Exclusive
)

// The rights that ACCESS asks about.
const (
	MayRead = 1 << iota
	MayLookup
	MayModify
	MayExtend
	MayDelete
	MayExecute
)

// Status is nfsstat3 or mountstat3. It unwraps to the errno of the same meaning.
type Status uint32

// The statuses that are used by name.
const (
	OK           Status = 0
	NotFound     Status = 2
	IOError      Status = 5
	Denied       Status = 13
	Stale        Status = 70
	BadHandle    Status = 10001
	NotSync      Status = 10002
	BadCookie    Status = 10003
	NotSupported Status = 10004
	TooSmall     Status = 10005
	BadType      Status = 10007
	TryLater     Status = 10008
)

var errnos = map[Status]unix.Errno{
	1: unix.EPERM, NotFound: unix.ENOENT, IOError: unix.EIO, 6: unix.ENXIO, Denied: unix.EACCES, 17: unix.EEXIST,
	18: unix.EXDEV, 19: unix.ENODEV, 20: unix.ENOTDIR, 21: unix.EISDIR, 22: unix.EINVAL, 27: unix.EFBIG, 28: unix.ENOSPC,
	30: unix.EROFS, 31: unix.EMLINK, 63: unix.ENAMETOOLONG, 66: unix.ENOTEMPTY, 69: unix.EDQUOT, Stale: unix.ESTALE,
	NotSupported: unix.EOPNOTSUPP, TryLater: unix.EAGAIN,
}

func (s Status) Error() string {
	if errno, ok := errnos[s]; ok {
		return errno.Error()
	}
	return fmt.Sprintf("NFS status %d", uint32(s))
}

func (s Status) Unwrap() error {
	if errno, ok := errnos[s]; ok {
		return errno
	}
	return nil
}

// StatusOf returns the status that reports an error.
func StatusOf(err error) Status {
	if err == nil {
		return OK
	}
	if status, ok := errors.AsType[Status](err); ok {
		return status
	}
	errno, _ := errors.AsType[unix.Errno](err)
	switch errno {
	case unix.EMFILE, unix.ENFILE, unix.ENOMEM:
		return TryLater
	case unix.ETXTBSY, unix.EBUSY:
		return Denied
	}
	for status, same := range errnos {
		if same == errno {
			return status
		}
	}
	return IOError
}
