package scsihost

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/scsi"
)

const logoutTimeout = time.Second

// Login is what a transport needs to open one connection.
type Login struct {
	Vector *engine.Vector
	Route  engine.Route
	Realm  *engine.Realm
	// Nonce tells a link's initiator ports from those of any other, and Index counts its connections. A
	// login with the values of an earlier one must end that one's session.
	Nonce [16]byte
	Index int
}

// Binding is a transport's way to one target.
type Binding interface {
	// Name returns the target's full name, which it may first have to discover.
	Name(ctx context.Context, path *initiator.Path) (string, error)
	// Dial attaches c to a new connection and logs in. If it fails, it leaves no connection behind.
	Dial(ctx context.Context, c *Conn, login Login) error
	// Sessions returns how many of a failed link's logins must be repeated, to end all of its sessions.
	Sessions(connections int) int
}

// Driver implements initiator.Driver.
type Driver struct {
	Binding Binding
	// Target is the URL's name without its LUN.
	Target string

	engine *engine.Engine
	mu     sync.Mutex
	lun    scsi.LUN
	hasLUN bool // otherwise it is the first disk's, once that is known
}

// NewDriver splits NAME[/LUN]. The caller sets Binding.
func NewDriver(t initiator.Target) (*Driver, error) {
	name, number, hasLUN := strings.Cut(t.Name, "/")
	index, err := strconv.ParseUint(number, 10, 14)
	if hasLUN && err != nil {
		return nil, fmt.Errorf("%q is not a LUN: they are numbered from 0 to %d", number, scsi.MaxLUN)
	}
	return &Driver{Target: name, engine: t.Engine, lun: scsi.LUNOf(int(index)), hasLUN: hasLUN}, nil
}

// link is one logical unit on one path.
type link struct {
	*Driver
	path    *initiator.Path
	realm   *engine.Realm
	nonce   [16]byte
	conns   []*Conn
	disk    disk
	refresh chan struct{}
	watcher sync.WaitGroup
}

// Connect implements initiator.Driver.
func (d *Driver) Connect(ctx context.Context, path *initiator.Path) (initiator.Link, error) {
	name, err := d.Binding.Name(ctx, path)
	if err != nil {
		return nil, err
	}
	l := &link{Driver: d, path: path, realm: d.engine.NewRealm(rdma.RemoteRead | rdma.RemoteWrite), refresh: make(chan struct{}, 1)}
	rand.Read(l.nonce[:])
	for i := range path.Ports {
		if err := l.open(ctx, i); err != nil {
			l.Close(true)
			return nil, err
		}
	}
	l.disk.info.Name, l.disk.info.Fabric = name, string(cmp.Or(l.conns[0].Endpoint.Fabric, "tcp"))
	for i, port := range path.Ports {
		ch := &channel{conn: l.conns[i], port: port, link: l}
		port.Vector.Call(func() { ch.conn.io = ch })
		port.Open(ch, Depth)
	}
	l.watcher.Go(l.watch)
	return l, nil
}

func (l *link) open(ctx context.Context, index int) error {
	l.mu.Lock()
	c, hasLUN := NewConn(l.lun, l.path.Fail), l.hasLUN
	l.mu.Unlock()
	err := l.Binding.Dial(ctx, c, Login{l.path.Ports[index].Vector, l.path.Route, l.realm, l.nonce, index})
	if err != nil {
		return err
	}
	if l.conns = append(l.conns, c); index > 0 {
		_, err = c.askOptional(ctx, scsi.CDB{scsi.OpTestUnitReady}, 0) // takes a new session's unit attentions
		return err
	}
	if !hasLUN {
		lun, err := c.firstDisk(ctx)
		if err != nil {
			return err
		}
		l.mu.Lock()
		l.lun, l.hasLUN = lun, true
		l.mu.Unlock()
	}
	l.disk, err = c.probe(ctx)
	return err
}

func (l *link) Info() initiator.Info { return l.disk.info }

func (l *link) Close(orderly bool) {
	if orderly {
		ctx, cancel := context.WithTimeout(context.Background(), logoutTimeout)
		defer cancel()
		for _, c := range l.conns {
			c.Logout(ctx)
		}
	}
	for _, c := range l.conns {
		c.End(engine.ErrFinished)
	}
	l.watcher.Wait()
	l.realm.Release()
}

// Logout ends the connection in good order, or at the latest with ctx. Call it off the loop.
func (c *Conn) Logout(ctx context.Context) {
	c.Endpoint.Vector.Post(reactor.Func(func() {
		if c.cause == nil {
			c.Transport.Logout()
		}
	}))
	_, _ = c.Endpoint.Await[struct{}](ctx, nil) // it returns only the cause of the end
}

// Fence implements initiator.Fencer: a target ends a session before it accepts another from the same port.
func (l *link) Fence(ctx context.Context, failed initiator.Link) error {
	realm := l.engine.NewRealm(0)
	defer realm.Release()
	for index := range l.Binding.Sessions(len(l.conns)) {
		c := NewConn(0, func(error) {})
		if err := l.Binding.Dial(ctx, c, Login{l.path.Control, l.path.Route, realm, failed.(*link).nonce, index}); err != nil {
			return err
		}
		goodbye, cancel := context.WithTimeout(ctx, logoutTimeout)
		c.Logout(goodbye)
		cancel()
	}
	return nil
}
