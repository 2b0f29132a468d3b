package nfsserver

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc"
)

var mountProcedure = procedure{serve: mount}

// serveMount keeps no list of mounts: a host's connection is what shows that it is there.
func (r *request) serveMount() {
	switch r.Number {
	case nfs.Mount:
		r.startMount()
	case nfs.MountExports:
		exports, _ := r.conn.server.catalog.Visible(r.conn.asCaller())
		for _, e := range exports {
			r.Results.Bool(true)
			r.Results.String("/" + e.Name)
			r.Results.Bool(false) // no groups
		}
		fallthrough
	case nfs.MountDump:
		r.Results.Bool(false)
		fallthrough
	case nfs.Unmount, nfs.UnmountAll:
		r.Finish()
	default:
		r.Refuse(oncrpc.NoProcedure)
	}
}

func (r *request) startMount() {
	r.procedure = &mountProcedure
	r.Results.Uint32(uint32(nfs.OK))
	names := strings.FieldsFunc(r.Args.String(nfs.MaxMountPath), func(c rune) bool { return c == '/' })
	var err error = nfs.NotFound
	if len(names) > 0 {
		if err = r.admit(folder.TagOf(names[0])); errors.Is(err, nfs.Stale) {
			err = nfs.NotFound
		}
	}
	if err != nil {
		r.conclude(err)
		r.reply()
		return
	}
	r.handle, r.mountAt = r.session.Root(), names[1:]
	r.begin()
}

// mount gives the handle of an export, or of a folder in it.
func mount(r *request, n *folder.Node) error {
	for _, name := range r.mountAt {
		var err error
		if n, err = n.Lookup(&r.caller, name); err != nil {
			return err
		}
		defer n.Close()
	}
	if n.Attributes.Type != nfs.Directory {
		return unix.ENOTDIR
	}
	handle := n.Handle()
	r.Results.Opaque(handle[:])
	r.Results.Uint32(1, oncrpc.AuthSys)
	return nil
}
