package millrace

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millrace-storage/millrace/internal/access"
)

// How long a change waits for storage before it goes on without.
const (
	openTimeout   = 10 * time.Second // to open
	answerTimeout = 2 * time.Second  // to tell its size, or to close
	retryTimeout  = 100 * time.Millisecond
)

// occasion is the reason for a change.
type occasion uint8

const (
	starting  occasion = iota
	editing            // Add or Remove
	reloading          // also looks for growth
	retrying
)

// transaction takes a server from one configuration to the next, under the server's lock. Whatever can
// fail comes first, in stage, and can be undone. Then commit lets the hosts see it.
type transaction struct {
	*Server
	occasion occasion
	next     Config
	layout

	openings map[string]*opening // by folded name
	staged   map[string]*served  // by folded name: every volume that will be served
	fresh    []string            // the names that protocols were told of for the first time
	sizes    map[*servedDisk]int64

	changes []Change
	retired []*retirement
}

// change applies an edit of the server's configuration: all of it, or nothing.
func (s *Server) change(ctx context.Context, occasion occasion, edit func(*Config) error) (*transaction, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.unlock()
	s.forgetRetired()
	t := &transaction{
		Server: s, occasion: occasion, next: s.config.clone(),
		openings: map[string]*opening{}, staged: map[string]*served{}, sizes: map[*servedDisk]int64{},
	}
	if edit != nil {
		if err := edit(&t.next); err != nil {
			return nil, err
		}
		t.next = t.next.clone()
	}
	if err := t.stage(ctx); err != nil {
		t.undo()
		return nil, err
	}
	t.commit()
	return t, nil
}

func (t *transaction) stage(ctx context.Context) (err error) {
	t.layout, err = planServer(&t.next, func(word string) bool {
		return (t.occasion != starting || t.next.Patient) && slices.Contains(t.config.Listen, word)
	})
	if err != nil {
		return err
	}
	for _, p := range t.plans {
		if err := t.checkContinuity(p); err != nil {
			return err
		}
	}
	if err := t.openStorage(ctx); err != nil {
		return err
	}
	for _, p := range t.plans {
		if err := t.stageVolume(p); err != nil {
			return err
		}
	}
	if t.occasion == reloading {
		if err := t.measure(ctx); err != nil {
			return err
		}
	}
	// Volumes exist before their ports open, so that a reconnecting host never finds its own missing.
	if t.occasion == starting {
		t.publishAccess()
	}
	for _, name := range t.fresh {
		t.catalog.Publish(t.staged[foldName(name)].export())
	}
	missing, err := t.network.listen(t.places)
	t.gaps = append(t.gaps, missing...)
	return err
}

// checkContinuity refuses to show hosts other storage under an identity that they are using.
func (t *transaction) checkContinuity(p *plan) error {
	now := t.volumes[foldName(p.name)]
	if now != nil && now.name != p.name {
		return blame(errInUse("name", now.name), "volume", p.index, "name")
	}
	for _, lun := range p.luns() {
		next := p.parts[lun]
		if slices.ContainsFunc(t.retiring, func(r *retirement) bool { return foldName(r.name) == foldName(next.Name) }) {
			return blame(fmt.Errorf("an earlier volume %s still has I/O in flight: try again once its storage answers", next.Name), next.key)
		}
		if now == nil {
			continue
		}
		before, kept := now.parts[lun]
		if now.folder != "" {
			before.ReadOnly = next.ReadOnly // NFS looks at it with every call
		}
		if key := before.differs(&next); kept && key != "" {
			return blame(errInUse(key, next.Name), next.key, key)
		}
	}
	return nil
}

func errInUse(key, name string) error {
	return fmt.Errorf("the %s of %s cannot change while it is served: remove it in one reload, and add it in the next", key, name)
}

// openStorage opens all new storage at once, and waits for it within a bound.
func (t *transaction) openStorage(ctx context.Context) error {
	var started []<-chan struct{}
	for _, p := range t.plans {
		key := foldName(p.name)
		now, earlier := t.volumes[key], t.awaited[key]
		switch {
		case now != nil && !slices.ContainsFunc(p.luns(), func(lun int) bool { _, has := now.parts[lun]; return !has }):
		case earlier != nil && earlier.plan.sameStorage(p) && (!isDone(earlier.done) || earlier.disks != nil):
			t.openings[key] = earlier
		default:
			t.openings[key] = t.startOpening(p, now)
			started = append(started, t.openings[key].done)
		}
	}
	if t.occasion == retrying {
		return t.wait(ctx, retryTimeout, started)
	}
	if t.occasion == starting && !t.next.Patient {
		return t.wait(ctx, 1<<62, started) // there is nothing else to serve meanwhile
	}
	return t.wait(ctx, openTimeout, started)
}

// wait returns nil when all are done, or when the time is up.
func (t *transaction) wait(ctx context.Context, limit time.Duration, all []<-chan struct{}) error {
	timeout := time.After(limit)
	for _, done := range all {
		select {
		case <-done:
		case <-timeout:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-t.closing:
			return errServerClosed
		}
	}
	return nil
}

// stageVolume puts a volume among the staged ones, or among the gaps.
func (t *transaction) stageVolume(p *plan) error {
	key := foldName(p.name)
	now, o := t.volumes[key], t.openings[key]
	wasAwaited := t.awaited[key] != nil && t.awaited[key].plan.sameStorage(p)
	v, err := now.withPlan(p), error(nil)
	if o != nil {
		v, err = o.result(p, now)
	}
	mayWait := wasAwaited || err != nil && t.occasion == starting && t.next.Patient
	if err == nil && (o != nil || !now.sameAccess(p)) {
		if err = blame(t.network.prepare(v.export()), "volume", p.index); now == nil && err == nil {
			t.fresh = append(t.fresh, p.name)
		} else if now == nil {
			_ = t.network.releaser(p.name)() // no host has seen it
			o.discard()
		}
	}
	switch {
	case err == nil:
		t.staged[key] = v
	case mayWait:
		t.gaps = append(t.gaps, Gap{Volume: p.name, Cause: err.Error()})
	default:
		return err
	}
	return nil
}

// measure asks every disk that stays for its size, all at once. One that does not answer keeps its size.
func (t *transaction) measure(ctx context.Context) error {
	type measurement struct {
		disk *servedDisk
		key  string
		size int64
		err  error
		done chan struct{}
	}
	var all []*measurement
	var started []<-chan struct{}
	for _, p := range t.plans {
		now := t.volumes[foldName(p.name)]
		for _, lun := range p.luns() {
			wanted := p.parts[lun].size
			if now == nil || now.disks[lun] == nil || wanted != 0 && wanted == now.parts[lun].size {
				continue
			}
			m := &measurement{disk: now.disks[lun], key: p.parts[lun].key, done: make(chan struct{})}
			if all = append(all, m); m.disk.measuring.TryLock() {
				started = append(started, m.done)
				go func() {
					m.size, m.err = m.disk.Measure(wanted)
					m.disk.measuring.Unlock()
					close(m.done)
				}()
			}
		}
	}
	if err := t.wait(ctx, answerTimeout, started); err != nil {
		return err
	}
	for _, m := range all {
		switch {
		case !isDone(m.done):
			t.note(m.disk.Name, Trouble, "its storage does not answer, so it keeps its size")
		case m.err != nil:
			return blame(m.err, m.key, "source")
		default:
			t.sizes[m.disk] = m.size
		}
	}
	return nil
}

func (t *transaction) undo() {
	for _, name := range t.fresh {
		t.catalog.Withdraw(name)
		_ = t.network.releaser(name)() // the change has failed already
	}
	for key, o := range t.openings {
		if o != t.awaited[key] {
			o.abandon()
		}
	}
}

func (t *transaction) commit() {
	before := t.volumes
	for _, p := range t.plans {
		if v := t.staged[foldName(p.name)]; v != nil {
			t.commitVolume(before[foldName(p.name)], v)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(before)) {
		if v := before[key]; t.staged[key] == nil {
			t.note(v.name, Removed, "")
			t.retired = append(t.retired, t.withdraw(v)...)
		}
	}
	t.publishAccess()
	t.engine.Expel(t.catalog.Admit) // connections that use no volume, as for discovery
	for key, o := range t.awaited {
		if t.openings[key] != o {
			o.abandon()
		}
	}
	maps.DeleteFunc(t.openings, func(key string, _ *opening) bool { return t.staged[key] != nil })
	if !slices.Equal(t.config.Listen, t.next.Listen) {
		t.note("", ListenChanged, "")
	}
	t.config, t.volumes, t.awaited = t.next, t.staged, t.openings
	for _, gap := range t.gaps {
		t.note(gap.Volume, Waiting, gap.Cause)
	}
	t.publishView(t.gaps)
}

// publishAccess tells the catalog who may connect, besides the hosts of the volumes that it has.
func (t *transaction) publishAccess() {
	awaited := map[string]access.Rules{}
	for _, p := range t.plans {
		if t.staged[foldName(p.name)] == nil {
			awaited[p.name] = p.rules
		}
	}
	t.catalog.Await(awaited)
	t.catalog.SetRules(t.rules)
}

func (t *transaction) commitVolume(now, v *served) {
	if now == nil {
		t.note(v.name, Added, "")
		return
	}
	if !now.sameAccess(v.plan) {
		t.note(v.name, AccessChanged, "")
	}
	if !now.sameAccess(v.plan) || !maps.Equal(now.disks, v.disks) {
		t.catalog.Publish(v.export())
	}
	for _, lun := range v.luns() {
		if d := v.disks[lun]; d != now.disks[lun] {
			t.note(d.Name, Added, "")
		} else if d != nil && d.Adopt(t.sizes[d]) {
			t.note(d.Name, Grown, fmt.Sprintf("%d bytes", d.Size()))
		}
	}
	for _, lun := range now.luns() {
		if d := now.disks[lun]; d != nil && v.disks[lun] == nil {
			t.note(d.Name, Removed, "")
			t.retired = append(t.retired, t.retire(d.Name, d.close))
		}
	}
}

func (t *transaction) note(volume string, kind ChangeKind, detail string) {
	t.changes = append(t.changes, Change{volume, kind, detail})
}
