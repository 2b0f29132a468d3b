package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/rdma/iwarp"
	"github.com/millrace-storage/millrace/internal/stream"
)

// maxHandshakes bounds the connections on one port that have not yet said what they are.
const maxHandshakes = 4096

// Service is what a protocol offers on one port. Either binding may be nil.
type Service struct {
	// Admit refuses a peer before anything that it sends is parsed.
	Admit func(access.Peer) error
	// RDMA runs on a goroutine of its own.
	RDMA func(*Incoming)
	// TCP runs on the new connection's loop.
	TCP func(*TCPConn) TCPHandler
}

// Listener is one service on one address and port.
type Listener struct {
	Address netip.AddrPort
	// Fabrics lists what carries RDMA here.
	Fabrics []Fabric
	// TCP says that the TCP binding is served. It is not where an iWARP card holds the port.
	TCP bool

	engine     *Engine
	service    Service
	socket     *net.TCPListener
	card       rdma.Listener
	handshakes atomic.Int32
}

// Listen serves on an address. Port 0 picks a free one.
func (e *Engine) Listen(address netip.AddrPort, fabric Fabric, service Service) (*Listener, error) {
	l := &Listener{Address: address, engine: e, service: service}
	if service.RDMA != nil && (fabric == Hardware || fabric != Software && !address.Addr().IsLoopback()) {
		if err := l.listenOnCard(fabric == Hardware); err != nil {
			return nil, err
		}
	}
	software := service.RDMA != nil && fabric != Hardware
	if software || service.TCP != nil {
		var err error
		switch l.socket, err = stream.Listen(e.setup, l.Address); {
		case err == nil:
			l.Address = netip.AddrPortFrom(address.Addr(), l.socket.Addr().(*net.TCPAddr).AddrPort().Port())
			if l.TCP = service.TCP != nil; software {
				l.Fabrics = append(l.Fabrics, Software)
			}
		case l.card == nil || !l.card.HoldsTCPPort():
			l.Close()
			return nil, err
		}
	}
	e.mu.Lock()
	closing := e.closing
	if !closing {
		e.listeners[l] = struct{}{}
		if l.socket != nil {
			e.busy.Go(func() { l.acceptAll(software) })
		}
	}
	e.mu.Unlock()
	if closing {
		l.Close()
		return nil, ErrClosed
	}
	return l, nil
}

func (l *Listener) listenOnCard(required bool) error {
	cards, err := LoadCards()
	if err == nil && !cards.Owns(l.Address.Addr()) {
		err = fmt.Errorf("%s: %w", l.Address.Addr(), rdma.ErrNoDevice)
	}
	if err != nil {
		if required {
			return err
		}
		return nil
	}
	if l.card, err = cards.Listen(l.Address, l.cardRequest); err != nil {
		return err
	}
	l.Address, l.Fabrics = l.card.Address(), []Fabric{Hardware}
	return nil
}

// Close stops accepting. Connections stay.
func (l *Listener) Close() {
	l.engine.mu.Lock()
	delete(l.engine.listeners, l)
	l.engine.mu.Unlock()
	if l.socket != nil {
		_ = l.socket.Close()
	}
	if l.card != nil {
		l.card.Close()
	}
}

func (l *Listener) cardRequest(link rdma.Link) {
	peer := access.Peer{User: access.UnknownUser}
	peer.Local, peer.Remote = link.Addresses()
	in := l.incoming(link, peer)
	if !l.engine.hold() {
		in.Reject(nil, ErrClosed)
		return
	}
	defer l.engine.busy.Done()
	if err := l.service.Admit(peer); err != nil {
		in.Reject(nil, err)
		return
	}
	l.service.RDMA(in)
}

func (l *Listener) incoming(link rdma.Link, peer access.Peer) *Incoming {
	return &Incoming{Peer: peer, Offer: link.Offer(), Device: link.Device(), engine: l.engine, link: link}
}

func (l *Listener) acceptAll(software bool) {
	for {
		conn, err := l.socket.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors: the backlog waits
			l.engine.Log.Warn("cannot accept", "port", l.Address.Port(), "cause", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		l.engine.busy.Go(func() {
			peer := access.Identify(stream.Addresses(conn))
			if err := l.greet(conn, peer, software); err != nil {
				_ = conn.Close()
				if !orderly(err) {
					l.engine.logRefusal(peer, err)
				}
			}
		})
	}
}

// greet hands a connection to the binding that its first bytes call for.
func (l *Listener) greet(conn *net.TCPConn, peer access.Peer, software bool) error {
	defer l.handshakes.Add(-1)
	if l.handshakes.Add(1) > maxHandshakes {
		return fmt.Errorf("%d other peers are in their handshake", maxHandshakes)
	}
	if err := l.service.Admit(peer); err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Now().Add(HandshakeTimeout)) // a closed connection fails the next read too
	defer context.AfterFunc(l.engine.setup, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	isRDMA, err := stream.HasPrefix(conn, iwarp.RequestKey)
	switch {
	case l.engine.setup.Err() != nil:
		return ErrClosed
	case err != nil:
		return err
	case isRDMA && software:
		link, err := iwarp.Incoming(conn)
		if err == nil {
			l.service.RDMA(l.incoming(link, peer))
		}
		return err
	case isRDMA:
		return errors.New("software RDMA is not served on this port")
	case l.service.TCP == nil:
		return errors.New("only RDMA is served on this port")
	}
	placement, err := l.engine.Place(peer.Remote.Addr().String(), len(l.engine.vectors))
	if err == nil {
		_, err = placement.Vector.adoptTCP(conn, peer, placement, l.service.TCP)
	}
	return err
}
