// Package iscsihost is the iSCSI initiator, over TCP and iSER. Each queue is a session of its own.
package iscsihost

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi"
	"github.com/millrace-storage/millrace/internal/scsi/scsihost"
)

// Options are the URL parameters of iSCSI and iSER.
var Options = []string{"initiator_name", "header_digest", "data_digest", "secrets_file"}

// defaultName is for a machine without open-iscsi. The ISID still tells its sessions from others.
const defaultName = "iqn.2027-01.local.millrace:initiator"

type binding struct {
	initiator.Target
	self                     string
	headerDigest, dataDigest bool
	secrets

	mu   sync.Mutex
	name string // short until discovery has resolved it
}

// NewDriver implements protocol.Protocol.
func NewDriver(t initiator.Target) (initiator.Driver, error) {
	d, err := scsihost.NewDriver(t)
	if err != nil {
		return nil, err
	}
	if d.Binding, err = newBinding(t, d.Target); err != nil {
		return nil, err
	}
	return d, nil
}

func newBinding(t initiator.Target, name string) (b *binding, err error) {
	b = &binding{Target: t, name: name, self: t.Options.Get("initiator_name")}
	if b.self == "" {
		system, _ := os.ReadFile("/etc/iscsi/initiatorname.iscsi") // most machines have none
		b.self = cmp.Or(assignments(system)["InitiatorName"], defaultName)
	}
	if max(len(b.self), len(name)) > iscsi.MaxName || strings.Contains(b.self+name, "\x00") {
		return nil, fmt.Errorf("an iSCSI name has at most %d bytes, and none is zero", iscsi.MaxName)
	}
	for option, on := range map[string]*bool{"header_digest": &b.headerDigest, "data_digest": &b.dataDigest} {
		if *on, err = t.Switch(option); err != nil {
			return nil, err
		} else if *on && t.Scheme != "iscsi" {
			return nil, fmt.Errorf("%s is an option of iscsi only", option)
		}
	}
	b.secrets, err = loadSecrets(t.Options.Get("secrets_file"))
	return b, err
}

// List implements protocol.Protocol.
func List(ctx context.Context, t initiator.Target, v *engine.Vector, route engine.Route) ([]initiator.Offer, error) {
	b, err := newBinding(t, "")
	if err != nil {
		return nil, err
	}
	return b.discover(ctx, v, route)
}

func (b *binding) discover(ctx context.Context, v *engine.Vector, route engine.Route) ([]initiator.Offer, error) {
	l := scsihost.Login{Vector: v, Route: route}
	rand.Read(l.Nonce[:])
	s, err := b.open(ctx, scsihost.NewConn(0, func(error) {}), l, "")
	if err != nil {
		return nil, err
	}
	v.Call(s.askForTargets)
	text, err := engine.Await(ctx, s.Endpoint, s.listed)
	goodbye, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if s.Conn.Logout(goodbye); err != nil {
		return nil, err
	}
	var names []string
	for _, p := range text {
		if p.Key == "TargetName" {
			names = append(names, p.Value)
		}
	}
	return initiator.OffersOf(names), nil
}

// Name asks discovery for the full name the first time.
func (b *binding) Name(ctx context.Context, path *initiator.Path) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if kind, _, dotted := strings.Cut(strings.ToLower(b.name), "."); dotted && (kind == "iqn" || kind == "eui" || kind == "naa") {
		return b.name, nil
	}
	offers, err := b.discover(ctx, path.Control, path.Route)
	if err != nil {
		return "", err
	}
	full, err := initiator.Resolve(offers, b.name)
	if err == nil {
		b.name = full
	}
	return full, err
}

func (*binding) Sessions(connections int) int { return connections }

func (b *binding) Dial(ctx context.Context, c *scsihost.Conn, l scsihost.Login) error {
	b.mu.Lock()
	name := b.name
	b.mu.Unlock()
	_, err := b.open(ctx, c, l, name)
	return err
}

// open logs in to a target, or without a name for discovery.
func (b *binding) open(ctx context.Context, c *scsihost.Conn, l scsihost.Login, name string) (*session, error) {
	const randomISID = 0x80 << 56
	isid := randomISID | (binary.BigEndian.Uint64(l.Nonce[:])+uint64(l.Index))<<24>>8
	opened := make(chan struct{})
	s := &session{Conn: c, params: iscsi.NewParams(b.Scheme == "iser", false), listed: make(chan iscsi.Text, 1)}
	s.login = &login{binding: b, target: name, isid: isid, done: opened}
	dial := s.dialTCP
	if b.Scheme == "iser" {
		dial = s.dialISER
	}
	if err := dial(ctx, l); err != nil {
		return nil, err
	}
	l.Vector.Call(s.beginLogin)
	_, err := engine.Await(ctx, c.Endpoint, opened)
	return s, err
}
