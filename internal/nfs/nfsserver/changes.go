package nfsserver

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
)

func setAttr(r *request, n *folder.Node) error {
	settings := nfs.DecodeSettings(&r.Args)
	var guard *nfs.Time
	if r.Args.Bool() {
		guard = new(nfs.DecodeTime(&r.Args))
	}
	if r.Args.Bad {
		return errGarbage
	}
	change, err := n.Set(&r.caller, settings, guard)
	change.Encode(&r.Results)
	return err
}

// blueprint decodes what follows the name in CREATE, MKDIR, SYMLINK and MKNOD.
func (r *request) blueprint() (b folder.Blueprint, err error) {
	args := &r.Args
	switch r.Number {
	case nfs.Create:
		if b.Type, b.How = nfs.Regular, args.Enum(nfs.Exclusive); b.How == nfs.Exclusive {
			b.Verifier = args.Uint64()
			return b, nil
		}
	case nfs.MkDir:
		b.Type = nfs.Directory
	case nfs.Symlink:
		b.Type = nfs.SymbolicLink
	case nfs.MkNod:
		if b.Type = nfs.Type(args.Enum(uint32(nfs.Pipe))); b.Type <= nfs.Directory || b.Type == nfs.SymbolicLink {
			return b, nfs.BadType
		}
	}
	switch b.Settings = nfs.DecodeSettings(args); b.Type {
	case nfs.SymbolicLink:
		b.Target = args.String(rpcserver.MaxArguments)
	case nfs.BlockDevice, nfs.CharDevice:
		b.Device = unix.Mkdev(args.Uint32(), args.Uint32())
	}
	return b, nil
}

func create(r *request, dir *folder.Node) error {
	name := r.name()
	blueprint, err := r.blueprint()
	if r.Args.Bad {
		return errGarbage
	} else if err != nil {
		return err
	}
	child, change, err := dir.Make(&r.caller, name, &blueprint)
	if err == nil {
		defer child.Close()
		handle := child.Handle()
		r.Results.Bool(true)
		r.Results.Opaque(handle[:])
		child.Attributes.EncodeOptional(&r.Results)
	}
	change.Encode(&r.Results)
	return err
}

func remove(r *request, dir *folder.Node) error {
	name := r.name()
	if r.Args.Bad {
		return errGarbage
	}
	change, err := dir.Remove(&r.caller, name, r.Number == nfs.RmDir)
	change.Encode(&r.Results)
	return err
}

// destination decodes the folder and name that end the arguments. The caller closes the folder.
func (r *request) destination() (*folder.Node, string, error) {
	handle, err := folder.ParseHandle(r.Args.Opaque(nfs.MaxHandle))
	name := r.name()
	switch {
	case r.Args.Bad:
		return nil, "", errGarbage
	case err != nil:
		return nil, "", err
	case handle.Tag() != r.session.tag:
		return nil, "", unix.EXDEV
	}
	dir, err := r.session.Find(&r.caller, &handle)
	return dir, name, err
}

func rename(r *request, from *folder.Node) error {
	name := r.name()
	to, newName, err := r.destination()
	if err != nil {
		return err
	}
	defer to.Close()
	changes, err := from.Rename(&r.caller, name, to, newName)
	changes[0].Encode(&r.Results)
	changes[1].Encode(&r.Results)
	return err
}

func link(r *request, n *folder.Node) error {
	dir, name, err := r.destination()
	if err != nil {
		return err
	}
	defer dir.Close()
	change, err := n.Link(&r.caller, dir, name)
	n.Attributes.EncodeOptional(&r.Results)
	change.Encode(&r.Results)
	return err
}
