package nfsclient

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

const (
	maxLinksFollowed = 40
	listingSize      = 64 << 10
)

var errOutside = errors.New("the path leads out of the folder that was opened")

// node is a file on the server.
type node struct {
	handle []byte
	nfs.Attributes
}

func (call caller) getAttr(handle []byte) (a nfs.Attributes, err error) {
	c := newCommand(nfs.GetAttr, handle)
	c.decode = results(a.Decode)
	err = call(c)
	return a, err
}

func (call caller) setAttr(handle []byte, settings nfs.Settings) error {
	c := newCommand(nfs.SetAttr, handle)
	settings.Encode(&c.args)
	c.args.Bool(false) // no guard
	return call(c)
}

func (call caller) lookup(dir []byte, name string) (n node, err error) {
	if len(name) > nfs.MaxName {
		return n, unix.ENAMETOOLONG
	}
	c := newCommand(nfs.Lookup, dir, name)
	c.decode = results(func(r *oncrpc.Reader) {
		n.handle = decodeHandle(r)
		n.DecodeOptional(r)
	})
	if err = call(c); err == nil && n.Type == 0 {
		n.Attributes, err = call.getAttr(n.handle)
	}
	return n, err
}

func (call caller) access(handle []byte) (rights uint32, err error) {
	c := newCommand(nfs.Access, handle)
	c.args.Uint32(nfs.MayModify)
	c.decode = results(func(r *oncrpc.Reader) {
		nfs.SkipOptional(r)
		rights = r.Uint32()
	})
	err = call(c)
	return rights, err
}

func (call caller) maxTransfer(handle []byte) (most int, err error) {
	c := newCommand(nfs.FSInfo, handle)
	c.decode = results(func(r *oncrpc.Reader) {
		nfs.SkipOptional(r)
		read, _, write := r.Uint32(), r.Uint64(), r.Uint32()
		most = int(min(read, write, 1<<30))
	})
	err = call(c)
	return most, err
}

func (call caller) readLink(handle []byte) (target string, err error) {
	c := newCommand(nfs.ReadLink, handle)
	c.maxReply, c.decode = nfs.MaxPath+100, results(func(r *oncrpc.Reader) {
		nfs.SkipOptional(r)
		target = r.String(nfs.MaxPath + 1)
	})
	err = call(c)
	return target, err
}

// walk resolves a path without ever leaving top. It follows symbolic links, and with follow also a last one.
func (call caller) walk(top node, path string, follow bool) (node, error) {
	trail, links := []node{top}, 0
	for path != "" {
		var name string
		here := trail[len(trail)-1]
		switch name, path, _ = strings.Cut(path, "/"); {
		case here.Type != nfs.Directory:
			return node{}, unix.ENOTDIR
		case name == "" || name == ".":
			continue
		case name == ".." && len(trail) == 1:
			return node{}, errOutside
		case name == "..":
			trail = trail[:len(trail)-1]
			continue
		}
		next, err := call.lookup(here.handle, name)
		if err != nil {
			return node{}, err
		}
		if next.Type != nfs.SymbolicLink || path == "" && !follow {
			trail = append(trail, next)
			continue
		}
		target, err := call.readLink(next.handle)
		switch links++; {
		case err != nil:
			return node{}, err
		case links > maxLinksFollowed:
			return node{}, unix.ELOOP
		case strings.HasPrefix(target, "/"):
			return node{}, errOutside
		}
		path = target + "/" + path
	}
	return trail[len(trail)-1], nil
}

// listing is how far a folder has been read.
type listing struct {
	cookie, verifier uint64
	end              bool
}

// list returns the next entries, without the dots.
func (call caller) list(dir []byte, at *listing) (entries []*fileInfo, err error) {
	c, next := newCommand(nfs.ReadDirPlus, dir), *at
	c.args.Uint64(at.cookie, at.verifier)
	c.args.Uint32(listingSize, listingSize)
	c.maxReply, c.decode = listingSize, results(func(r *oncrpc.Reader) {
		nfs.SkipOptional(r)
		for next.verifier = r.Uint64(); r.Bool(); {
			r.Uint64()
			e := &fileInfo{name: r.String(nfs.MaxName)}
			next.cookie = r.Uint64()
			if e.attributes.DecodeOptional(r); r.Bool() {
				r.Opaque(nfs.MaxHandle)
			}
			if e.name == "" || strings.ContainsAny(e.name, "/\x00") {
				r.Fail()
			} else if e.name != "." && e.name != ".." {
				entries = append(entries, e)
			}
		}
		if next.end = r.Bool(); !next.end && next.cookie == at.cookie {
			r.Fail()
		}
	})
	if err := call(c); err != nil {
		return nil, err
	}
	described := entries[:0]
	for _, e := range entries {
		if e.attributes.Type == 0 {
			n, err := call.lookup(dir, e.name)
			if errors.Is(err, nfs.NotFound) {
				continue
			} else if err != nil {
				return nil, err
			}
			e.attributes = n.Attributes
		}
		described = append(described, e)
	}
	*at = next
	return described, nil
}

// read makes one READ.
func (call caller) read(handle, p []byte, offset int64) (n int, end bool, err error) {
	c := newCommand(nfs.Read, handle)
	encodeRange(&c.args, offset, len(p))
	c.in, c.decode = p, results(func(r *oncrpc.Reader) { n, end = c.rpc.Placed, decodeRead(r, c.rpc.Placed) })
	if err := call(c); err != nil {
		return 0, false, err
	}
	return n, end, nil
}

// write makes one unstable WRITE.
func (call caller) write(handle, p []byte, offset int64) (n int, verifier uint64, err error) {
	c := newCommand(nfs.Write, handle)
	encodeWrite(&c.args, offset, len(p), nfs.Unstable)
	c.out, c.decode = p, results(func(r *oncrpc.Reader) { n, _, verifier = decodeWrite(r, len(p)) })
	if err := call(c); err != nil {
		return 0, 0, err
	}
	return n, verifier, nil
}

func (call caller) commit(handle []byte) (verifier uint64, err error) {
	c := newCommand(nfs.Commit, handle)
	encodeRange(&c.args, 0, 0)
	c.decode = results(func(r *oncrpc.Reader) { verifier = decodeCommit(r) })
	err = call(c)
	return verifier, err
}
