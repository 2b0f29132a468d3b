package nfsserver

import (
	"math"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
)

// maxListing bounds the reply to one READDIR or READDIRPLUS.
const maxListing = 64 << 10

// name reads a file name. One that is merely too long is not garbage, and gets its own status.
func (r *request) name() string { return r.Args.String(rpcserver.MaxArguments) }

func getAttr(r *request, n *folder.Node) error {
	n.Attributes.Encode(&r.Results)
	return nil
}

func lookup(r *request, dir *folder.Node) error {
	child, err := dir.Lookup(&r.caller, r.name())
	if err == nil {
		defer child.Close()
		handle := child.Handle()
		r.Results.Opaque(handle[:])
		child.Attributes.EncodeOptional(&r.Results)
	}
	dir.Attributes.EncodeOptional(&r.Results)
	return err
}

func checkAccess(r *request, n *folder.Node) error {
	n.Attributes.EncodeOptional(&r.Results)
	r.Results.Uint32(r.Args.Uint32() & r.caller.Rights(&n.Attributes))
	return nil
}

func readLink(r *request, n *folder.Node) error {
	length, err := n.ReadLink(r.Buffer())
	if n.Attributes.EncodeOptional(&r.Results); err == nil {
		r.Results.Uint32(uint32(length))
		r.SetPayload(length, true)
	}
	return err
}

// decodeListing ignores the cookie verifier, since cookies stay valid, and READDIRPLUS's hint of the names' share.
func (r *request) decodeListing() {
	r.offset = r.Args.Uint64()
	if r.Args.Uint64(); r.Number == nfs.ReadDirPlus {
		r.Args.Uint32()
	}
	r.count = int(min(r.Args.Uint32(), maxListing))
}

func readDir(r *request, dir *folder.Node) error {
	// The count also covers the status, the folder's attributes, the verifier and the two closing words.
	const overhead = 4 + 88 + 8 + 8
	if r.count < overhead {
		return nfs.TooSmall
	}
	plus, entries := r.Number == nfs.ReadDirPlus, oncrpc.Writer(r.Buffer()[:0])
	var one oncrpc.Writer
	end, err := dir.List(&r.caller, r.offset, plus, func(e *folder.Entry) bool {
		one = one[:0]
		one.Bool(true)
		one.Uint64(e.FileID)
		one.String(e.Name)
		if one.Uint64(e.Cookie); plus {
			if e.Attributes.EncodeOptional(&one); one.Bool(e.Attributes.Type != 0) {
				one.Opaque(e.Handle[:])
			}
		}
		fits := len(entries)+len(one) <= r.count-overhead
		if fits {
			entries = append(entries, one...)
		}
		return fits
	})
	if err == nil && !end && len(entries) == 0 {
		err = nfs.TooSmall
	}
	if dir.Attributes.EncodeOptional(&r.Results); err == nil {
		r.Results.Uint64(0)
		entries.Bool(false)
		entries.Bool(end)
		r.SetPayload(len(entries), false)
	}
	return err
}

func fsStat(r *request, n *folder.Node) error {
	s, err := n.Space()
	if n.Attributes.EncodeOptional(&r.Results); err == nil {
		unit := uint64(s.Frsize)
		r.Results.Uint64(s.Blocks*unit, s.Bfree*unit, s.Bavail*unit, s.Files, s.Ffree, s.Ffree)
		r.Results.Uint32(0) // it may change at any time
	}
	return err
}

func fsInfo(r *request, n *folder.Node) error {
	const (
		most       = rpcserver.MaxPayload
		multiple   = 4096
		properties = 0x1b // hard links, symbolic links, one PATHCONF for all files, and times that can be set
	)
	n.Attributes.EncodeOptional(&r.Results)
	r.Results.Uint32(most, most, multiple, most, most, multiple, maxListing)
	r.Results.Uint64(math.MaxInt64)
	r.Results.Uint32(0, 1, properties) // times have nanoseconds
	return nil
}

func pathConf(r *request, n *folder.Node) error {
	const maxLinks = 32000 // the least among Linux's usual file systems
	n.Attributes.EncodeOptional(&r.Results)
	// Long names are refused, only root gives files away, and case matters and is kept.
	r.Results.Uint32(maxLinks, nfs.MaxName, 1, 1, 0, 1)
	return nil
}
