package nfsclient

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
)

const (
	portMapperPort = 111
	maxExportList  = 256 << 10
)

// getPort is PMAPPROC_GETPORT (RFC 1833).
var getPort = oncrpc.Procedure{Program: 100000, Version: 2, Number: 3}

func mountCall(number uint32) *command {
	return &command{Program: nfs.MountProgram, Version: nfs.Version, Number: number}
}

// findMount returns the way to MOUNT: the URL's mountport, or the NFS connection, or the port that rpcbind names.
// New connections go in l.
func (d *driver) findMount(ctx context.Context, v *engine.Vector, route engine.Route, conn *rpcclient.Conn, l *link) (caller, error) {
	dial := func(port uint16) (caller, error) {
		route.Remote = netip.AddrPortFrom(route.Remote.Addr(), port)
		conn, err := l.dial(ctx, v, route, false, func(error) {})
		return d.callerOn(ctx, conn), err
	}
	if d.mountPort != 0 {
		return dial(d.mountPort)
	}
	same := d.callerOn(ctx, conn)
	if err := same(mountCall(nfs.Null)); !errors.Is(err, oncrpc.NoProgram) {
		return same, err
	}
	var port uint32
	query := &command{Procedure: getPort, decode: func(r *oncrpc.Reader) error { port = r.Enum(65535); return nil }}
	query.args.Uint32(nfs.MountProgram, nfs.Version, unix.IPPROTO_TCP, 0)
	mapper, err := dial(portMapperPort)
	if err == nil {
		err = mapper(query)
	}
	if err != nil || port == 0 {
		return nil, errors.New("neither this port nor rpcbind leads to the server's MOUNT service: add ?mountport=N to the URL")
	}
	return dial(uint16(port))
}

func (call caller) exports() (offers []initiator.Offer, err error) {
	c := mountCall(nfs.MountExports)
	c.maxReply, c.decode = maxExportList, func(r *oncrpc.Reader) error {
		for r.Bool() {
			name := r.String(nfs.MaxMountPath)
			for offers = append(offers, initiator.Offer{Name: strings.Trim(name, "/"), FullName: name}); r.Bool(); {
				r.Opaque(nfs.MaxName) // a group of hosts
			}
		}
		return nil
	}
	err = call(c)
	return offers, err
}

// mount returns the longest export that the URL's path starts with, its handle, and the rest of the path.
func (d *driver) mount(ctx context.Context, v *engine.Vector, route engine.Route, conn *rpcclient.Conn) (export string, handle []byte, rest string, err error) {
	temporary := d.newLink()
	defer temporary.Close(true)
	call, err := d.findMount(ctx, v, route, conn, temporary)
	if err != nil {
		return "", nil, "", err
	}
	offers, err := call.exports()
	if err != nil {
		return "", nil, "", err
	}
	for _, offer := range offers {
		if after, ok := strings.CutPrefix("/"+d.Name+"/", strings.TrimSuffix("/"+offer.Name, "/")+"/"); ok && len(offer.FullName) > len(export) {
			export, rest = offer.FullName, after
		}
	}
	if export == "" {
		_, err = initiator.Resolve(offers, d.Name)
		return "", nil, "", cmp.Or(err, initiator.ErrNotFound)
	}
	c := mountCall(nfs.Mount)
	c.args.String(export)
	c.decode = results(func(r *oncrpc.Reader) { handle = decodeHandle(r) })
	if err := call(c); err != nil {
		return "", nil, "", fmt.Errorf("mount %q: %w", export, explain(err))
	}
	// The handle stays valid, and the server's list of mounts stays short.
	c.Number, c.xid, c.decode = nfs.Unmount, 0, nil
	_ = call(c)
	return export, handle, rest, nil
}

func decodeHandle(r *oncrpc.Reader) []byte {
	handle := r.Opaque(nfs.MaxHandle)
	if len(handle) == 0 {
		r.Fail()
	}
	return bytes.Clone(handle)
}

func join(export, rest string) string { return path.Join("/", export, rest) }

// List implements protocol.Protocol.
func List(ctx context.Context, t initiator.Target, v *engine.Vector, route engine.Route) ([]initiator.Offer, error) {
	d, err := newDriver(t)
	if err != nil {
		return nil, err
	}
	l := d.newLink()
	defer l.Close(true)
	conn, err := l.dial(ctx, v, route, d.overRDMA(), func(error) {})
	if err != nil {
		return nil, err
	}
	call, err := d.findMount(ctx, v, route, conn, l)
	if err != nil {
		return nil, err
	}
	return call.exports()
}
