package millrace

import (
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/volume"
)

// lunSeparator joins a volume's name and a LUN to the name of a further disk. Identifiers derive from that
// name, so it never changes.
const lunSeparator = ":"

// plan is a volume's settings, checked as far as they can be without touching its storage.
type plan struct {
	name    string
	index   int // in Config.Volumes
	allow   []string
	rules   access.Rules
	secrets Secrets
	parts   map[int]part // by LUN
}

// part is one disk's settings, as the volume that it would be alone.
type part struct {
	Volume
	key  string // its table in the file
	size int64  // what its source states, or 0
}

// foldName makes names that differ only in case collide, as they do in iSCSI.
func foldName(name string) string { return strings.ToLower(name) }

// layout is a configuration, checked as far as it can be without touching storage or ports.
type layout struct {
	rules  access.Rules
	places []place
	gaps   []Gap
	plans  []*plan
}

// planServer takes as optional the entries of Listen that may be missing.
func planServer(config *Config, optional func(word string) bool) (l layout, err error) {
	if l.rules, err = parseRules(config.Allow); err != nil {
		return l, err
	}
	if l.places, l.gaps, err = resolveListen(config.Listen, optional); err != nil {
		return l, err
	}
	l.plans, err = planVolumes(config, firstRemote(l.places, l.gaps))
	return l, err
}

// planVolumes checks a configuration's volumes. Remote is an address beyond loopback that is listened on, or "".
func planVolumes(config *Config, remote string) ([]*plan, error) {
	var plans []*plan
	names := map[string]bool{}
	paths := map[string]part{}
	for i, v := range config.Volumes {
		p, err := planVolume(v, i, config.Allow)
		if err != nil {
			return nil, blame(err, "volume", i)
		}
		if names[foldName(p.name)] {
			return nil, blame(fmt.Errorf("two volumes are named %s: rename one, as in NAME=SOURCE", p.name), "volume", i, "name")
		}
		if remote != "" && !p.rules.AdmitsRemote() {
			err := fmt.Errorf("listening on %s needs an address rule that says who may connect to %s: add --allow with an address, a CIDR or any", remote, p.name)
			return nil, blame(err, "volume", i, "allow")
		}
		for _, lun := range p.luns() {
			d := p.parts[lun]
			if other, taken := paths[filepath.Clean(d.Source)]; taken && (!other.ReadOnly || !d.ReadOnly) {
				return nil, blame(fmt.Errorf("%s and %s have the same source: only read-only volumes can share one", other.Name, d.Name), d.key, "source")
			} else if IsPath(d.Source) {
				paths[filepath.Clean(d.Source)] = d
			}
		}
		names[foldName(p.name)], plans = true, append(plans, p)
	}
	return plans, nil
}

func planVolume(v Volume, index int, allow []string) (p *plan, err error) {
	if len(v.Allow) > 0 {
		allow = v.Allow
	}
	p = &plan{index: index, allow: allow, secrets: v.Secrets}
	first := part{Volume: v, key: "volume." + strconv.Itoa(index)}
	if err := first.check(); err != nil {
		return nil, err
	}
	if p.name, err = v.name(); err != nil {
		return nil, blame(err, "name")
	}
	if p.rules, err = parseRules(allow); err != nil {
		return nil, err
	}
	if err := v.Secrets.check(); err != nil {
		return nil, blame(err, "secrets")
	}
	first.Name = p.name
	p.parts = map[int]part{0: first}
	for i, d := range v.Disks {
		if _, taken := p.parts[d.LUN]; taken || d.LUN < 1 || d.LUN > maxLUN {
			return nil, blame(fmt.Errorf("each further disk of %s needs a LUN of its own, from 1 to %d, and not %d", p.name, maxLUN, d.LUN), "disk", i, "lun")
		}
		further := part{
			key: first.key + ".disk." + strconv.Itoa(i), Name: p.name + lunSeparator + strconv.Itoa(d.LUN),
			Source: d.Source, Backend: d.Backend, ReadOnly: d.ReadOnly || v.ReadOnly, BlockSize: d.BlockSize, Direct: d.Direct,
		}
		if err := further.check(); err != nil {
			return nil, blame(err, "disk", i)
		}
		p.parts[d.LUN] = further
	}
	return p, nil
}

func (p *plan) luns() []int { return slices.Sorted(maps.Keys(p.parts)) }

func (p *part) check() (err error) {
	if (p.Source == "") == (p.Backend == nil) {
		return errors.New("a volume needs either a source, such as a file or mem:1G, or a back end")
	}
	if size := p.BlockSize; size != 0 && (size < 512 || size > 64<<10 || bits.OnesCount(uint(size)) != 1) {
		return blame(fmt.Errorf("a volume cannot have %d-byte blocks: choose a power of two from 512 to 65536", size), "block_size")
	}
	p.size, err = p.statedSize()
	return blame(err, "source")
}

// differs returns the key of a setting that keeps next from being the same disk, perhaps larger, or "".
func (p *part) differs(next *part) string {
	kind, _ := splitSource(p.Source)
	nextKind, _ := splitSource(next.Source)
	switch {
	case kind != nextKind || p.size == 0 && p.Source != next.Source || !sameBackend(p.Backend, next.Backend):
		return "source"
	case p.ReadOnly != next.ReadOnly:
		return "read_only"
	case p.BlockSize != next.BlockSize:
		return "block_size"
	case p.Direct != next.Direct:
		return "direct"
	}
	return ""
}

// sameStorage reports whether what was opened for p would do for next.
func (p *plan) sameStorage(next *plan) bool {
	return maps.EqualFunc(p.parts, next.parts, func(a, b part) bool {
		return a.Name == b.Name && a.size == b.size && a.differs(&b) == ""
	})
}

func (p *plan) sameAccess(next *plan) bool {
	return slices.Equal(p.allow, next.allow) && p.secrets == next.secrets &&
		p.parts[0].ReadOnly == next.parts[0].ReadOnly && p.parts[0].NoRootSquash == next.parts[0].NoRootSquash
}

func (v Volume) equal(other Volume) bool {
	a, errA := planVolume(v, 0, nil)
	b, errB := planVolume(other, 0, nil)
	return errA == nil && errB == nil && a.sameStorage(b) && a.sameAccess(b)
}

// sameBackend is ==, which would panic on a struct that holds a slice.
func sameBackend(a, b volume.Volume) bool {
	if a == nil || reflect.ValueOf(a).Comparable() {
		return a == b
	}
	return reflect.DeepEqual(a, b)
}
