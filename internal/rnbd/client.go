package rnbd

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/rtrs"
)

// Options are the URL parameters of RNBD, named as in Linux.
var Options = []string{"access_mode", "sessname"}

const closeTimeout = 2 * time.Second

// driver is one device, in a session of its own.
type driver struct {
	*rtrs.ClientSession
	name string

	mu       sync.Mutex // held while the device is opened or closed
	mode     accessMode
	anyMode  bool // the user has not chosen, so a read-only volume will do
	openings int  // the links that rely on the device being open
}

// link is the device on one path.
type link struct {
	*rtrs.ClientPath
	driver     *driver
	path       *initiator.Path
	device     uint32
	mode       accessMode
	info       initiator.Info
	stop       chan struct{}
	background sync.WaitGroup
}

// NewDriver implements protocol.Protocol.
func NewDriver(t initiator.Target) (initiator.Driver, error) {
	d := &driver{name: t.Name, mode: readWrite, anyMode: !t.Options.Has("access_mode")}
	if len(t.Name) > maxName || strings.Contains(t.Name, "\x00") {
		return nil, fmt.Errorf("an RNBD device path has at most %d bytes, and no NUL", maxName)
	}
	var err error
	if !d.anyMode {
		d.mode, err = parseAccessMode(t.Options.Get("access_mode"))
	}
	if err == nil && t.Options.Has("sessname") {
		err = rtrs.CheckName(t.Options.Get("sessname"))
	}
	if err != nil {
		return nil, err
	}
	d.ClientSession = rtrs.NewClientSession(t.Engine, t.Options.Get("sessname"))
	return d, nil
}

// Connect implements initiator.Driver. Each path opens the device, since the server may have lost it.
func (d *driver) Connect(ctx context.Context, path *initiator.Path) (initiator.Link, error) {
	transport, err := d.ClientSession.Connect(ctx, path)
	if err != nil {
		return nil, err
	}
	l := &link{ClientPath: transport, driver: d, path: path, stop: make(chan struct{})}
	if err := l.start(ctx); err != nil {
		transport.Close()
		return nil, err
	}
	for i, port := range path.Ports {
		ch := &channel{conn: l.Conns[i], port: port, device: l.device}
		ch.conn.SetConsumer(ch)
		port.Open(ch, l.Depth())
	}
	l.background.Go(l.followSize)
	return l, nil
}

func (l *link) start(ctx context.Context) error {
	if err := l.Exchange(ctx, encodeSessionInfo(typeSessionInfo, protocolVersion), make([]byte, sessionInfoSize)); err != nil {
		return err
	}
	d := l.driver
	d.mu.Lock()
	defer d.mu.Unlock()
	mode := d.mode
	reply, err := l.open(ctx, mode)
	if d.anyMode && (errors.Is(err, unix.EACCES) || errors.Is(err, unix.EROFS)) {
		mode = readOnly
		reply, err = l.open(ctx, mode)
	}
	if err != nil {
		return explainOpen(err)
	}
	l.mode, d.mode, d.anyMode = mode, mode, false
	d.openings++
	l.device, l.info = reply.Device, initiator.Info{
		Name: d.name, Size: int64(reply.Sectors << sectorShift), ReadOnly: mode == readOnly,
		BlockSize: int(reply.BlockSize), PhysicalBlockSize: int(max(reply.PhysicalBlockSize, reply.BlockSize)),
		MaxTransfer:    l.MaxData(),
		MaxDiscard:     min(int64(reply.MaxDiscardSectors)<<sectorShift, maxRange),
		MaxWriteZeroes: min(int64(reply.MaxZeroesSectors)<<sectorShift, maxRange),
		Fabric:         string(l.Fabric()),
	}
	if string(reply.Mark[:]) == idMark {
		l.info.ID = hex.EncodeToString(reply.ID[:])
	}
	return nil
}

func (l *link) open(ctx context.Context, mode accessMode) (openReply, error) {
	answer := make([]byte, openReplySize)
	if err := l.Exchange(ctx, openRequest{mode, l.driver.name, true}.encode(), answer); err != nil {
		return openReply{}, err
	}
	reply, ok := decodeOpenReply(answer)
	if !ok {
		return reply, initiator.ProtocolError("an open reply of type %d, for %d sectors in blocks of %d", reply.Type, reply.Sectors, reply.BlockSize)
	}
	return reply, nil
}

func explainOpen(err error) error {
	switch {
	case errors.Is(err, initiator.ErrDisconnected):
		return err
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("%w: check the name, since RNBD cannot list what a server offers", initiator.ErrNotFound)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EROFS):
		return fmt.Errorf("%w: the volume is closed to this host, or is read-only and needs access_mode=ro", initiator.ErrDenied)
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("the volume already has a writer (%w): add access_mode=ro to read it, or access_mode=migration to be its second writer", err)
	}
	return fmt.Errorf("the server cannot open the volume: %w", err)
}

// Info implements initiator.Link.
func (l *link) Info() initiator.Info { return l.info }

// followSize asks again now and then, since RNBD has no message for a resize. Opening twice changes nothing.
func (l *link) followSize() {
	ticker := time.NewTicker(rtrs.HeartbeatInterval)
	defer ticker.Stop()
	for {
		select {
		case <-l.stop:
			return
		case <-l.News:
		case <-ticker.C:
		}
		reply, err := l.open(context.Background(), l.mode)
		if err == nil && reply.Device != l.device {
			err = errClosedByServer
		}
		if err != nil {
			l.path.Fail(err)
			return
		}
		l.path.Resized(int64(reply.Sectors << sectorShift))
	}
}

// Close implements initiator.Link. The last link closes the device, so that the next writer need not wait
// until the server notices.
func (l *link) Close(orderly bool) {
	close(l.stop)
	d := l.driver
	d.mu.Lock()
	if d.openings--; d.openings == 0 && orderly {
		ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
		_ = l.Exchange(ctx, encodeClose(l.device), nil) // the end of the session closes it too
		cancel()
	}
	d.mu.Unlock()
	l.ClientPath.Close()
	l.background.Wait()
}

// Fence implements initiator.Fencer. It outlasts ctx: Linux's server may need its heartbeat timeout to give
// a path up, and that is no fault of this link.
func (l *link) Fence(_ context.Context, failed initiator.Link) error {
	select {
	case <-failed.(*link).Forgotten():
		return nil
	case <-l.Gone():
		return initiator.ErrDisconnected
	}
}
