package target

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/state"
)

// Authority is the date and domain in every NQN and IQN of a server.
const Authority = "2027-01.local.millrace"

var (
	// ErrNotFound says that a host named no export.
	ErrNotFound = errors.New("no such volume")
	// ErrNotReady is an ErrNotFound that will pass. A protocol that can should tell the host to try again.
	ErrNotReady = fmt.Errorf("%w yet: its storage is missing", ErrNotFound)
)

// Export is what hosts reach under one name: disks, or a folder. A published Export is never changed.
type Export struct {
	Name string
	// Disks holds LUN n and namespace n+1 at index n. It may have gaps.
	Disks []*Disk
	// Folder is the path of an NFS export, which has no disks.
	Folder   string
	ReadOnly bool // of the folder
	// NoRootSquash lets the root user of a host act as root in the folder.
	NoRootSquash bool
	Rules        access.Rules
	Secrets      Secrets
}

// Secrets is what hosts must prove that they know, and what the server proves in return. Empty means none.
type Secrets struct {
	CHAPUser, CHAPSecret             string
	MutualCHAPUser, MutualCHAPSecret string
	NVMeHostKey, NVMeControllerKey   string
}

// Disk returns the disk at an index, or nil.
func (e *Export) Disk(index uint64) *Disk {
	if index < uint64(len(e.Disks)) {
		return e.Disks[index]
	}
	return nil
}

// Catalog is a server's exports, and the hosts attached to them. Its methods are safe for concurrent use,
// and those that do not say that they wait may be called on a loop.
type Catalog struct {
	Server string
	State  state.Dir

	mu          sync.Mutex
	rules       access.Rules
	exports     map[string]*Export
	awaited     map[string]access.Rules
	sessions    uint64
	attachments map[*Attachment]struct{}
	departed    map[string]Counters // by export, of the hosts that have left
	generation  uint64
}

// NewCatalog returns an empty catalog.
func NewCatalog(server string, dir state.Dir) *Catalog {
	return &Catalog{
		Server: server, State: dir,
		exports: map[string]*Export{}, attachments: map[*Attachment]struct{}{}, departed: map[string]Counters{},
	}
}

// QualifiedName returns an export's NQN or IQN: kind is "nqn" or "iqn".
func (c *Catalog) QualifiedName(kind, export string) string {
	return fmt.Sprintf("%s.%s:%s:%s", kind, Authority, c.Server, export)
}

// SetRules says who may connect besides the peers that some export admits, if only to find nothing.
func (c *Catalog) SetRules(rules access.Rules) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rules = rules
}

// Await names the exports that are still to come, with their rules. The catalog keeps the map.
func (c *Catalog) Await(awaited map[string]access.Rules) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaited = awaited
}

// Admit refuses a peer whose address no rule allows. It is an engine.Service's Admit.
func (c *Catalog) Admit(peer access.Peer) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.rules.CheckAddress(peer)
	if err == nil {
		return nil
	}
	for _, e := range c.exports {
		if e.Rules.CheckAddress(peer) == nil {
			return nil
		}
	}
	for _, rules := range c.awaited {
		if rules.CheckAddress(peer) == nil {
			return nil
		}
	}
	return err
}

// Find is for a protocol whose name for an export only derives from the real one. It returns the export that
// matches, or the error that Attach would give the caller.
func (c *Catalog) Find(caller Caller, match func(name string) bool) (*Export, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, names := range []iter.Seq[string]{maps.Keys(c.exports), maps.Keys(c.awaited)} {
		for name := range names {
			if match(name) {
				return c.exportFor(&caller, name)
			}
		}
	}
	return nil, ErrNotFound
}

// exportFor runs under c.mu. Only those whom an awaited export will admit learn that it is coming.
func (c *Catalog) exportFor(caller *Caller, name string) (*Export, error) {
	e := c.exports[name]
	if e == nil {
		if rules, ok := c.awaited[name]; ok && rules.Check(caller.Peer, caller.Name) == nil {
			return nil, ErrNotReady
		}
		return nil, ErrNotFound
	}
	if err := caller.check(e); err != nil {
		return nil, err
	}
	// A host that came back would only be hung up on again, and would try this path with every request.
	if slices.ContainsFunc(e.Disks, func(d *Disk) bool { return d != nil && d.cutOff.Load() }) {
		return nil, ErrNotReady
	}
	return e, nil
}

// Exports returns all exports by name, and a number that changes when they do.
func (c *Catalog) Exports() ([]*Export, uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.SortedFunc(maps.Values(c.exports), func(a, b *Export) int { return strings.Compare(a.Name, b.Name) }), c.generation
}

// Visible is Exports for discovery: only those that the caller could attach to.
func (c *Catalog) Visible(caller Caller) ([]*Export, uint64) {
	exports, generation := c.Exports()
	return slices.DeleteFunc(exports, func(e *Export) bool { return caller.check(e) != nil }), generation
}

// Publish adds or replaces an export. It waits until the hosts that it no longer admits are gone.
func (c *Catalog) Publish(e *Export) { c.replace(e.Name, e) }

// Withdraw removes an export, and waits until its hosts are gone.
func (c *Catalog) Withdraw(name string) { c.replace(name, nil) }

func (c *Catalog) replace(name string, e *Export) {
	var revoked, changed []*Attachment
	c.mu.Lock()
	before := c.exports[name]
	if c.generation++; e == nil {
		delete(c.exports, name)
		delete(c.departed, name)
	} else {
		c.exports[name] = e
	}
	for a := range c.attachments {
		switch {
		case a.Export().Name != name:
		case e == nil || before == nil || e.Folder != before.Folder || !a.moveTo(e):
			revoked = append(revoked, a)
		case !slices.Equal(before.Disks, e.Disks):
			changed = append(changed, a)
		}
	}
	c.mu.Unlock()
	for _, a := range changed {
		a.listener.Changed(Change{Kind: DisksChanged})
	}
	for _, a := range revoked {
		cause := fmt.Errorf("%w: volume %s is no longer served to this host", access.ErrDenied, name)
		if revoker, ok := a.listener.(Revoker); ok {
			a.Fence()
			revoker.Revoked(cause)
		} else {
			a.End(cause)
		}
	}
	for _, a := range revoked {
		<-a.Gone()
	}
}

// Census returns the hosts that are attached and, by export, what those that have left did. It takes both at one
// instant, so that no host counts twice.
func (c *Catalog) Census() ([]*Attachment, map[string]Counters) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.attachments)), maps.Clone(c.departed)
}

// Announce tells the hosts that see change.Disk, or those among them that match.
func (c *Catalog) Announce(change Change, match func(*Attachment) bool) {
	c.mu.Lock()
	attached := slices.Collect(maps.Keys(c.attachments))
	c.mu.Unlock()
	for _, a := range attached {
		if slices.Contains(a.Export().Disks, change.Disk) && (match == nil || match(a)) {
			a.listener.Changed(change)
		}
	}
}
