// Package optin is where a package that links C libraries offers itself to the root package, which must not
// import it.
package optin

import (
	"io"

	"github.com/millrace-storage/millrace/volume"
)

// Storage is a volume that its opener closes.
type Storage interface {
	volume.Volume
	io.Closer
}

// OpenRBD is nil unless the program imports volume/rbd.
var OpenRBD func(name string, readOnly bool) (Storage, error)
