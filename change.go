package millrace

// Change is one thing that a reload did, or could not do.
type Change struct {
	Volume string     `json:"volume,omitempty"`
	Kind   ChangeKind `json:"kind"`
	Detail string     `json:"detail,omitempty"`
}

// ChangeKind says what a Change is.
type ChangeKind string

// The kinds of Change.
const (
	Added         ChangeKind = "added"
	Removed       ChangeKind = "removed"
	Grown         ChangeKind = "grown"
	AccessChanged ChangeKind = "access changed"
	ListenChanged ChangeKind = "addresses changed"
	// Waiting is a Gap that is still open.
	Waiting ChangeKind = "waiting"
	// Trouble is storage that did not answer in time, or could not be flushed.
	Trouble ChangeKind = "trouble"
)
