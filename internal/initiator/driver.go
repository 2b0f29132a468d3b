package initiator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"strconv"

	"github.com/millrace-storage/millrace/internal/engine"
)

// Target is a parsed URL, as a protocol sees it.
type Target struct {
	Scheme string
	Engine *engine.Engine
	// Name is the URL's path, unescaped, without its first slash.
	Name string
	// Options holds the query parameters that the protocol declared as its own.
	Options url.Values
}

// Offer is one volume that a server lists.
type Offer struct {
	// Name opens the volume in a URL.
	Name string `json:"name"`
	// FullName is what other clients call it.
	FullName string `json:"full_name"`
}

// Driver is a protocol's client for one session. If it is an io.Closer, it is closed last of all.
type Driver interface {
	// Connect opens a path: it calls Open on each of its ports. It may be called for several paths at once,
	// and again after a link has failed. If it fails, it leaves no connection behind. An error that wraps
	// ErrDenied is not retried.
	Connect(ctx context.Context, path *Path) (Link, error)
}

// Link is an open path.
type Link interface {
	Info() Info
	// Close ends all of its connections, and waits until no request's Data is in use. It does not complete
	// the requests in flight: the session sends them again. With orderly, it may first say goodbye.
	Close(orderly bool)
}

// Fencer is a Link that can make the server drop what it may still hold of a failed link. Writes that were
// in flight there are sent again only after that, so that the first attempt cannot land later.
type Fencer interface {
	Fence(ctx context.Context, failed Link) error
}

// Channel is the driver's side of a Port. It is called on the port's loop.
type Channel interface {
	// Issue sends a checked request under a tag that is below the port's depth. It returns false if the
	// protocol has no room now, and calls Port.Resume once it has.
	Issue(tag int, r *Request) bool
}

// ProtocolError returns the cause for ending a connection to a server that breaks the rules.
func ProtocolError(format string, args ...any) error {
	return fmt.Errorf("the server broke the protocol: "+format, args...)
}

// Switch reads an option that is on or off, and that only one scheme has. Its bare name turns it on.
func (t Target) Switch(option, scheme string) (on bool, err error) {
	on = t.Options.Has(option)
	if value := t.Options.Get(option); value != "" {
		if on, err = strconv.ParseBool(value); err != nil {
			return false, fmt.Errorf("%s is true or false, not %q", option, value)
		}
	}
	if on && t.Scheme != scheme {
		return false, fmt.Errorf("%s is an option of %s only", option, scheme)
	}
	return on, nil
}

// ReadSecrets reads the file that an option names. Its errors leave out the path, where a secret may have been
// typed by mistake.
func (t Target) ReadSecrets(option string) (text []byte, err error) {
	const maxSize = 64 << 10
	file, err := os.Open(t.Options.Get(option))
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, maxSize))
	}
	if withPath, ok := errors.AsType[*fs.PathError](err); ok {
		err = withPath.Err
	}
	return text, err
}
