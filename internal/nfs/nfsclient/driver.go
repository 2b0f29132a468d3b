// Package nfsclient is the NFSv3 client, over RDMA and TCP. A URL's file is a volume, and its folder an FS.
package nfsclient

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// Options are the URL parameters of NFS.
var Options = []string{"uid", "gid", "mountport"}

// errOnePath stands because writes are sent again, after a server's crash, only while no other request flows.
var errOnePath = errors.New("NFS takes only one path")

type driver struct {
	initiator.Target
	credential oncrpc.Credential
	mountPort  uint16
	xid        atomic.Uint32
	journal    journal
	token      uuid.UUID

	mu    sync.Mutex // held while connecting
	route engine.Route
	root  node // what the URL names; it does not change once a Connect has succeeded
	info  initiator.Info
}

// NewDriver implements protocol.Protocol.
func NewDriver(t initiator.Target) (initiator.Driver, error) { return newDriver(t) }

func newDriver(t initiator.Target) (*driver, error) {
	if t.Options.Has("path") {
		return nil, errOnePath
	}
	d := &driver{Target: t, credential: oncrpc.Credential{User: uint32(os.Geteuid()), Group: uint32(os.Getegid())}}
	d.xid.Store(rand.Uint32())
	d.token = uuid.New()
	c := &d.credential
	if groups, err := os.Getgroups(); err == nil && !t.Options.Has("uid") {
		for _, group := range groups[:min(len(groups), oncrpc.MaxGroups)] {
			c.Groups[c.GroupCount] = uint32(group)
			c.GroupCount++
		}
	}
	var port uint32
	for option, number := range map[string]*uint32{"uid": &c.User, "gid": &c.Group, "mountport": &port} {
		if text := t.Options.Get(option); t.Options.Has(option) {
			value, err := strconv.ParseUint(text, 10, 32)
			if *number = uint32(value); err != nil || port > 65535 {
				return nil, fmt.Errorf("%s is a number in range, not %q", option, text)
			}
		}
	}
	d.mountPort = uint16(port)
	return d, nil
}

// begin starts a message in w. A zero xid takes a new one.
func (d *driver) begin(w *oncrpc.Writer, xid uint32, procedure oncrpc.Procedure) uint32 {
	for xid == 0 {
		xid = d.xid.Add(1)
	}
	*w = (*w)[:0]
	(&oncrpc.CallHeader{XID: xid, Procedure: procedure, Credential: d.credential}).Encode(w)
	return xid
}

// link is the connections of a path.
type link struct {
	realm *engine.Realm
	conns []*rpcclient.Conn
	info  initiator.Info
}

func (d *driver) newLink() *link {
	return &link{realm: d.Engine.NewRealm(rdma.RemoteRead | rdma.RemoteWrite)}
}

func (l *link) dial(ctx context.Context, v *engine.Vector, route engine.Route, overRDMA bool, closed func(error)) (conn *rpcclient.Conn, err error) {
	if overRDMA {
		conn, err = rpcclient.DialRDMA(ctx, v, route, l.realm, closed)
	} else {
		conn, err = rpcclient.DialTCP(ctx, v, route, closed)
	}
	if err == nil {
		l.conns = append(l.conns, conn)
	}
	return conn, err
}

func (l *link) Info() initiator.Info { return l.info }

func (l *link) Close(bool) {
	for _, conn := range l.conns {
		conn.Shut(engine.ErrFinished)
	}
	l.realm.Release()
}

func (d *driver) overRDMA() bool { return d.Scheme == "nfs+rdma" }

// Connect implements initiator.Driver.
func (d *driver) Connect(ctx context.Context, path *initiator.Path) (initiator.Link, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.route = cmp.Or(d.route, path.Route); d.route != path.Route {
		return nil, errOnePath
	}
	l := d.newLink()
	if err := d.connect(ctx, path, l); err != nil {
		l.Close(false)
		return nil, err
	}
	return l, nil
}

func (d *driver) connect(ctx context.Context, path *initiator.Path, l *link) (err error) {
	for i, port := range path.Ports {
		c := newChannel(d, path, port)
		if c.conn, err = l.dial(ctx, port.Vector, path.Route, d.overRDMA(), path.Fail); err != nil {
			return err
		}
		if err := d.claim(ctx, c.conn, i); err != nil {
			return err
		}
		port.Open(c, depth)
	}
	direct := d.callerOn(ctx, l.conns[0])
	if d.root.handle == nil {
		err = d.open(ctx, path, l.conns[0])
	} else {
		err = d.journal.recover(direct, d.root.handle)
	}
	if err != nil {
		return err
	}
	// A file that has gone is no reason to go on reconnecting: each request will say so.
	if now, err := direct.getAttr(d.root.handle); err == nil && now.Type == nfs.Regular {
		d.info.Size = int64(now.Size)
	} else if err != nil && !isStatus(err) {
		return err
	}
	l.info = d.info
	l.info.Fabric = string(cmp.Or(l.conns[0].Fabric, "tcp"))
	d.journal.setSize(l.info.Size)
	return nil
}

// claim ends a port's previous connection. Servers other than Millrace refuse the call, which does no harm.
func (d *driver) claim(ctx context.Context, conn *rpcclient.Conn, port int) error {
	token := uuid.NewSHA1(d.token, []byte(strconv.Itoa(port)))
	err := d.callerOn(ctx, conn)(&command{Procedure: nfs.Claim, args: token[:]})
	if _, refused := errors.AsType[oncrpc.Outcome](err); refused {
		return nil
	}
	return err
}

// open finds what the URL names, the first time.
func (d *driver) open(ctx context.Context, path *initiator.Path, conn *rpcclient.Conn) error {
	export, handle, rest, err := d.mount(ctx, path.Control, path.Route, conn)
	if err != nil {
		return err
	}
	direct := d.callerOn(ctx, conn)
	top := node{handle: handle}
	if top.Attributes, err = direct.getAttr(handle); err != nil {
		return explain(err)
	}
	root, err := direct.walk(top, rest, true)
	if err != nil {
		return d.advise(explain(err))
	}
	if root.Type > nfs.Directory {
		return errors.New("that is neither a file nor a folder")
	}
	most, err := direct.maxTransfer(handle)
	if err != nil {
		return err
	}
	rights, err := direct.access(root.handle)
	if err != nil {
		return err
	}
	d.root, d.info = root, initiator.Info{
		Name: join(export, rest), ID: hex.EncodeToString(root.handle), Model: "NFSv3 file", BlockSize: 1, PhysicalBlockSize: 1,
		ReadOnly: rights&nfs.MayModify == 0, MaxTransfer: min(most, engine.MaxBuffer), Extensible: true,
	}
	if root.Type == nfs.Directory {
		d.info.Model = "NFSv3 folder"
	}
	return nil
}

func isStatus(err error) bool {
	_, ok := errors.AsType[nfs.Status](err)
	return ok
}

// advise names the usual reason why root is refused.
func (d *driver) advise(err error) error {
	if d.credential.User == 0 && errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w: the server may treat root as nobody, so add ?uid=N to the URL, or serve with --no-root-squash", err)
	}
	return err
}
