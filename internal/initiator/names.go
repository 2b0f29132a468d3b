package initiator

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
)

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
		if offer.Name == name || offer.FullName == name {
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

// Name is a volume's name in a protocol that has discovery. It is safe for concurrent use.
type Name struct {
	mu   sync.Mutex
	text string
	full bool
}

// NewName takes a URL's name, which is a short one unless full.
func NewName(text string, full bool) *Name { return &Name{text: text, full: full} }

// Full returns the full name. Once discovery has given it, it stays, so that every path leads to one volume.
func (n *Name) Full(discover func() ([]Offer, error)) (string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.full {
		return n.text, nil
	}
	offers, err := discover()
	if err != nil {
		return "", err
	}
	text, err := Resolve(offers, n.text)
	if err == nil {
		n.text, n.full = text, true
	}
	return text, err
}
