package volume

import "errors"

// Shared is a volume that other servers, its gateways, may be serving at the same time. It caches nothing.
// The server offers no reservations on it, since they would bind only its own hosts.
type Shared interface {
	// Identity names the storage itself, the same on every gateway and for all time. Hosts take two
	// gateways' volumes for one only if it matches.
	Identity() string
	// Seat returns a number below seats that no other running gateway has. It must not block.
	Seat() (seat, seats int)
	// CompareAndWriteAt writes one block if it equals expected, atomically against all gateways.
	CompareAndWriteAt(expected, data []byte, offset int64) (written bool, err error)
	// OnGrowth asks for a call, on any goroutine, whenever someone has enlarged the volume.
	OnGrowth(func())
}

// ErrCutOff says that this server has lost a volume that other gateways may still reach. The host's
// connection ends, so that it tries another path where it would otherwise see an I/O error.
// Hosts that connect afterwards are turned away, until the volume is served anew.
var ErrCutOff = errors.New("this gateway is cut off from the volume")
