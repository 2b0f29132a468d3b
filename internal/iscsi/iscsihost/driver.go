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

	name *initiator.Name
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
	kind, _, dotted := strings.Cut(strings.ToLower(name), ".")
	full := dotted && (kind == "iqn" || kind == "eui" || kind == "naa")
	b = &binding{Target: t, name: initiator.NewName(name, full), self: t.Options.Get("initiator_name")}
	if b.self == "" {
		system, _ := os.ReadFile("/etc/iscsi/initiatorname.iscsi") // most machines have none
		b.self = cmp.Or(assignments(system)["InitiatorName"], defaultName)
	}
	if max(len(b.self), len(name)) > iscsi.MaxName || strings.Contains(b.self+name, "\x00") {
		return nil, fmt.Errorf("an iSCSI name has at most %d bytes, and none is zero", iscsi.MaxName)
	}
	for option, on := range map[string]*bool{"header_digest": &b.headerDigest, "data_digest": &b.dataDigest} {
		if *on, err = t.Switch(option, "iscsi"); err != nil {
			return nil, err
		}
	}
	b.secrets, err = loadSecrets(t)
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
	text, err := s.Endpoint.Await(ctx, s.listed)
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

func (b *binding) Name(ctx context.Context, path *initiator.Path) (string, error) {
	return b.name.Full(func() ([]initiator.Offer, error) { return b.discover(ctx, path.Control, path.Route) })
}

func (*binding) Sessions(connections int) int { return connections }

func (b *binding) Dial(ctx context.Context, c *scsihost.Conn, l scsihost.Login) error {
	name, err := b.name.Full(func() ([]initiator.Offer, error) { return b.discover(ctx, l.Vector, l.Route) })
	if err == nil {
		_, err = b.open(ctx, c, l, name)
	}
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
	_, err := c.Endpoint.Await(ctx, opened)
	return s, err
}
