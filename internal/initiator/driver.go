package initiator

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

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

// Switch reads an option that is on or off. Its bare name turns it on.
func (t Target) Switch(option string) (bool, error) {
	value := t.Options.Get(option)
	if value == "" {
		return t.Options.Has(option), nil
	}
	on, err := strconv.ParseBool(value)
	if err != nil {
		return false, fmt.Errorf("%s is true or false, not %q", option, value)
	}
	return on, nil
}

// OffersOf lists NQNs or IQNs once each. What follows the last colon is the short name, where that is unique.
func OffersOf(fullNames []string) []Offer {
	fullNames = slices.Compact(slices.Sorted(slices.Values(fullNames)))
	short := func(full string) string { return full[strings.LastIndex(full, ":")+1:] }
	uses := map[string]int{}
	for _, full := range fullNames {
		uses[short(full)]++
	}
	offers := []Offer{}
	for _, full := range fullNames {
		if name := short(full); name != "" && uses[name] == 1 {
			offers = append(offers, Offer{name, full})
		} else {
			offers = append(offers, Offer{full, full})
		}
	}
	return offers
}

// Resolve returns the full name for a short one, or an error that says what there is.
func Resolve(offers []Offer, name string) (string, error) {
	const maxListed = 8
	var names []string
	for _, offer := range offers {
		if offer.Name == name {
			return offer.FullName, nil
		}
		names = append(names, strconv.Quote(offer.Name))
	}
	switch {
	case len(names) == 0:
		return "", fmt.Errorf("%w: the server offers this host nothing; check its --allow rules", ErrNotFound)
	case len(names) > maxListed:
		names = append(names[:maxListed], "and more")
	}
	return "", fmt.Errorf("%w: the server offers %s", ErrNotFound, strings.Join(names, ", "))
}
