package nfs

import "github.com/millrace-storage/millrace/internal/oncrpc"

// Type is ftype3.
type Type uint32

// The types of file.
const (
	Regular Type = iota + 1
	Directory
	BlockDevice
	CharDevice
	SymbolicLink
	Socket
	Pipe
)

// Time is nfstime3.
type Time struct{ Seconds, Nanoseconds uint32 }

// DecodeTime reads a time.
func DecodeTime(r *oncrpc.Reader) Time { return Time{r.Uint32(), r.Uint32()} }

// TimeOf clamps a Unix time to what NFS can carry: 1970 to 2106.
func TimeOf(seconds, nanoseconds int64) Time {
	return Time{uint32(min(max(seconds, 0), 1<<32-1)), uint32(nanoseconds)}
}

func (t Time) encode(w *oncrpc.Writer) { w.Uint32(t.Seconds, t.Nanoseconds) }

// Attributes is fattr3. Where they are optional, a zero Type means that there are none.
type Attributes struct {
	Type                        Type
	Mode, Links, User, Group    uint32
	Size, Used                  uint64
	Major, Minor                uint32
	FileSystem, FileID          uint64
	Accessed, Modified, Changed Time
}

// Encode writes fattr3.
func (a *Attributes) Encode(w *oncrpc.Writer) {
	pair := func(high, low uint32) uint64 { return uint64(high)<<32 | uint64(low) }
	w.Uint32(uint32(a.Type))
	w.Uint64(pair(a.Mode, a.Links), pair(a.User, a.Group), a.Size, a.Used, pair(a.Major, a.Minor), a.FileSystem, a.FileID,
		pair(a.Accessed.Seconds, a.Accessed.Nanoseconds), pair(a.Modified.Seconds, a.Modified.Nanoseconds), pair(a.Changed.Seconds, a.Changed.Nanoseconds))
}

// Decode reads fattr3.
func (a *Attributes) Decode(r *oncrpc.Reader) {
	*a = Attributes{
		Type(r.Enum(uint32(Pipe))), r.Uint32(), r.Uint32(), r.Uint32(), r.Uint32(), r.Uint64(), r.Uint64(),
		r.Uint32(), r.Uint32(), r.Uint64(), r.Uint64(), DecodeTime(r), DecodeTime(r), DecodeTime(r),
	}
	if a.Size > 1<<63-1 {
		r.Fail()
	}
}

// EncodeOptional writes post_op_attr.
func (a *Attributes) EncodeOptional(w *oncrpc.Writer) {
	if w.Bool(a.Type != 0) {
		a.Encode(w)
	}
}

// DecodeOptional reads post_op_attr.
func (a *Attributes) DecodeOptional(r *oncrpc.Reader) {
	if *a = (Attributes{}); r.Bool() {
		a.Decode(r)
	}
}

// SkipOptional passes over post_op_attr.
func SkipOptional(r *oncrpc.Reader) {
	if r.Bool() {
		r.Fixed(84)
	}
}

// Change is wcc_data: a file just before and just after a call.
type Change struct{ Before, After Attributes }

// Encode writes wcc_data.
func (c *Change) Encode(w *oncrpc.Writer) {
	if w.Bool(c.Before.Type != 0) {
		w.Uint64(c.Before.Size)
		c.Before.Modified.encode(w)
		c.Before.Changed.encode(w)
	}
	c.After.EncodeOptional(w)
}

// SkipChange passes over wcc_data.
func SkipChange(r *oncrpc.Reader) {
	if r.Bool() {
		r.Fixed(24)
	}
	SkipOptional(r)
}

// How a time is set.
const (
	KeepTime = iota
	ServerTime
	ClientTime
)

// TimeSetting is set_atime or set_mtime.
type TimeSetting struct {
	How uint32
	Time
}

// Settings is sattr3.
type Settings struct {
	SetMode, SetUser, SetGroup, SetSize bool
	Mode, User, Group                   uint32
	Size                                uint64
	Times                               [2]TimeSetting // accessed, modified
}

// Encode writes sattr3.
func (s *Settings) Encode(w *oncrpc.Writer) {
	if w.Bool(s.SetMode) {
		w.Uint32(s.Mode)
	}
	if w.Bool(s.SetUser) {
		w.Uint32(s.User)
	}
	if w.Bool(s.SetGroup) {
		w.Uint32(s.Group)
	}
	if w.Bool(s.SetSize) {
		w.Uint64(s.Size)
	}
	for _, t := range s.Times {
		if w.Uint32(t.How); t.How == ClientTime {
			t.encode(w)
		}
	}
}

// DecodeSettings reads sattr3.
func DecodeSettings(r *oncrpc.Reader) (s Settings) {
	if s.SetMode = r.Bool(); s.SetMode {
		s.Mode = r.Uint32() & 0o7777
	}
	if s.SetUser = r.Bool(); s.SetUser {
		s.User = r.Uint32()
	}
	if s.SetGroup = r.Bool(); s.SetGroup {
		s.Group = r.Uint32()
	}
	if s.SetSize = r.Bool(); s.SetSize {
		s.Size = r.Uint64()
	}
	for i := range s.Times {
		if s.Times[i].How = r.Enum(ClientTime); s.Times[i].How == ClientTime {
			s.Times[i].Time = DecodeTime(r)
		}
	}
	return s
}
