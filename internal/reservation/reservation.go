// Package reservation has the rules of persistent reservations, which SCSI (SPC-4 section 5.13) and NVMe
// (Base Specification 2.0 section 8.19) share, and of SCSI's older RESERVE. It does no I/O.
package reservation

import (
	"errors"
	"slices"
)

// Host identifies a registrant across connections and restarts. Each protocol uses a prefix of its own.
type Host string

// Type is a kind of reservation, numbered as in NVMe.
type Type uint8

// The reservation types.
const (
	None Type = iota
	WriteExclusive
	ExclusiveAccess
	WriteExclusiveRegistrants
	ExclusiveAccessRegistrants
	WriteExclusiveAll
	ExclusiveAccessAll
)

// Valid reports whether t is a type that can be held.
func (t Type) Valid() bool { return t > None && t <= ExclusiveAccessAll }

// AllRegistrants reports whether every registrant is a holder.
func (t Type) AllRegistrants() bool { return t >= WriteExclusiveAll }

func (t Type) admitsRegistrants() bool { return t >= WriteExclusiveRegistrants }
func (t Type) admitsReaders() bool     { return t%2 == 1 }

// MaxRegistrants bounds the registrations of one volume.
const MaxRegistrants = 256

// The ways in which a command can fail.
var (
	ErrConflict       = errors.New("reservation conflict")
	ErrInvalidRelease = errors.New("the reservation has another type")
	ErrInvalidKey     = errors.New("the key to preempt must not be zero")
	ErrInvalidType    = errors.New("unknown reservation type")
	ErrFull           = errors.New("too many registrations")
)

// Registrant is a host and its key.
type Registrant struct {
	Host Host   `json:"host"`
	Key  uint64 `json:"key"`
}

// State is a volume's reservations. A published State is never changed. Its JSON form is stored.
type State struct {
	Generation  uint32       `json:"-"`
	Registrants []Registrant `json:"registrants"`
	Type        Type         `json:"type"`
	Holder      Host         `json:"holder"` // empty for an all-registrants type
	// Persistent says that a host asked for the state to survive a restart.
	Persistent bool `json:"persistent"`
	// Legacy is the holder of a RESERVE(6), if any.
	Legacy Host `json:"-"`
}

// Key returns a host's key, and whether it is registered.
func (s *State) Key(host Host) (uint64, bool) {
	for _, r := range s.Registrants {
		if r.Host == host {
			return r.Key, true
		}
	}
	return 0, false
}

// Holds reports whether host is a holder of the persistent reservation.
func (s *State) Holds(host Host) bool {
	_, registered := s.Key(host)
	return registered && (s.Holder == host || s.Type.AllRegistrants())
}

// Allows reports whether host may read, or write.
func (s *State) Allows(host Host, write bool) bool {
	if s.Legacy != "" {
		return s.Legacy == host
	}
	if s.Type == None || !write && s.Type.admitsReaders() {
		return true
	}
	_, registered := s.Key(host)
	return registered && (s.Holder == host || s.Type.admitsRegistrants())
}

// Action is what a Command does.
type Action uint8

// The actions.
const (
	// Register adds NewKey. It succeeds without effect if the host already has that key.
	Register Action = iota
	// Replace changes a registrant's key to NewKey.
	Replace
	Unregister
	// SetKey is SCSI's REGISTER: it adds, replaces, or with a zero NewKey removes.
	SetKey
	Reserve
	Release
	Clear
	// Preempt removes the registrants whose key is NewKey, and takes the reservation if one held it.
	Preempt
	// SetPersistence changes nothing else, and needs no registration.
	SetPersistence
	LegacyReserve
	LegacyRelease
	// LegacyReset drops any host's RESERVE(6), as a reset does.
	LegacyReset
)

// Persistence is a registration's wish for State.Persistent.
type Persistence uint8

// The wishes.
const (
	KeepPersistence Persistence = iota
	Volatile
	Persistent
)

// Command is one request of a host.
type Command struct {
	Action      Action
	Host        Host
	Key, NewKey uint64
	IgnoreKey   bool
	Type        Type
	Persistence Persistence
}

// Event is what another host must be told.
type Event uint8

// The events, numbered as in NVMe's notification log.
const (
	RegistrationPreempted Event = iota + 1
	ReservationReleased
	ReservationPreempted
)

// Notice is an event for one host.
type Notice struct {
	Host  Host
	Event Event
}

// transition is a state being changed by one command.
type transition struct {
	State
	Command
	notices []Notice
}

// Apply returns the state after c, and whom to tell. It leaves s unchanged.
func (s *State) Apply(c Command) (*State, []Notice, error) {
	t := transition{State: *s, Command: c}
	t.Registrants = slices.Clone(s.Registrants)
	var err error
	switch {
	case c.Action >= LegacyReserve:
		err = t.legacy()
	case s.Legacy != "":
		err = ErrConflict
	case c.Action == SetPersistence:
		t.Persistent = c.Persistence == Persistent
	case c.Action <= SetKey:
		err = t.register()
	default:
		err = t.reserve()
	}
	if err != nil {
		return nil, nil, err
	}
	return &t.State, t.notices, nil
}

func (t *transition) legacy() error {
	switch {
	case t.Action == LegacyReset:
		t.Legacy = ""
	case len(t.Registrants) > 0:
		// SPC-4 section 5.13.3: hosts with access succeed without effect, and others conflict.
		if t.State.Type == None || !t.Allows(t.Host, true) {
			return ErrConflict
		}
	case t.Action == LegacyRelease:
		if t.Legacy == t.Host {
			t.Legacy = ""
		}
	case t.Legacy != "" && t.Legacy != t.Host:
		return ErrConflict
	default:
		t.Legacy = t.Host
	}
	return nil
}

func (t *transition) register() error {
	current, registered := t.State.Key(t.Host)
	remove := t.Action == Unregister || t.Action == SetKey && t.NewKey == 0
	switch {
	case t.Action == Register && registered && current != t.NewKey,
		t.Action != Register && !t.IgnoreKey && current != t.Command.Key,
		(t.Action == Replace || t.Action == Unregister) && !registered:
		return ErrConflict
	case remove:
		t.unregister()
	case registered:
		t.Registrants[slices.Index(t.Registrants, Registrant{t.Host, current})].Key = t.NewKey
	case len(t.Registrants) == MaxRegistrants:
		return ErrFull
	default:
		t.Registrants = append(t.Registrants, Registrant{t.Host, t.NewKey})
	}
	if t.Persistence != KeepPersistence && (registered || !remove) {
		t.Persistent = t.Persistence == Persistent
	}
	t.Generation++
	return nil
}

func (t *transition) unregister() {
	t.Registrants = slices.DeleteFunc(t.Registrants, func(r Registrant) bool { return r.Host == t.Host })
	if t.Holder == t.Host || len(t.Registrants) == 0 {
		t.release()
	}
}

func (t *transition) release() {
	if t.State.Type.admitsRegistrants() {
		t.tellOthers(ReservationReleased)
	}
	t.State.Type, t.Holder = None, ""
}

func (t *transition) tellOthers(event Event) {
	for _, r := range t.Registrants {
		if r.Host != t.Host {
			t.notices = append(t.notices, Notice{r.Host, event})
		}
	}
}

func (t *transition) take() {
	if t.State.Type, t.Holder = t.Command.Type, t.Host; t.State.Type.AllRegistrants() {
		t.Holder = ""
	}
}

func (t *transition) reserve() error {
	if current, registered := t.State.Key(t.Host); !registered || current != t.Command.Key {
		return ErrConflict
	}
	held, asked := t.State.Type, t.Command.Type
	switch {
	case t.Action == Clear:
		t.tellOthers(ReservationPreempted)
		t.Registrants, t.State.Type, t.Holder = nil, None, ""
		t.Generation++
	case t.Action == Preempt:
		return t.preempt()
	case t.Action == Release && !t.Holds(t.Host):
	case t.Action == Release && held != asked:
		return ErrInvalidRelease
	case t.Action == Release:
		t.release()
	case !asked.Valid():
		return ErrInvalidType
	case held == None:
		t.take()
	case !t.Holds(t.Host) || held != asked:
		return ErrConflict
	}
	return nil
}

func (t *transition) preempt() error {
	held := t.State.Type
	holderKey, _ := t.State.Key(t.Holder)
	takesOver := held != None && t.NewKey == holderKey // which is zero for an all-registrants type
	matches := func(r Registrant) bool { return r.Key == t.NewKey || takesOver && held.AllRegistrants() }
	switch {
	case takesOver && !t.Command.Type.Valid():
		return ErrInvalidType
	case !takesOver && t.NewKey == 0:
		return ErrInvalidKey
	case !slices.ContainsFunc(t.Registrants, matches):
		return ErrConflict
	}
	t.Registrants = slices.DeleteFunc(t.Registrants, func(r Registrant) bool {
		if r.Host == t.Host {
			return matches(r) && !takesOver
		}
		if matches(r) {
			t.notices = append(t.notices, Notice{r.Host, RegistrationPreempted})
		}
		return matches(r)
	})
	if takesOver {
		if t.take(); t.State.Type != held {
			t.tellOthers(ReservationReleased)
		}
	} else if len(t.Registrants) == 0 {
		t.release()
	}
	t.Generation++
	return nil
}
