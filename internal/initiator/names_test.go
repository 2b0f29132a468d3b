package initiator

import (
	"errors"
	"testing"
)

// Linux's target takes any text for an NQN, so a full name need not look like one.
func TestANameIsResolvedOnceWhateverItsFullForm(t *testing.T) {
	asked := 0
	discover := func() ([]Offer, error) {
		asked++
		return OffersOf([]string{"store:disk", "store:other"}), nil
	}
	for _, typed := range []string{"disk", "store:disk"} {
		name := NewName(typed, false)
		asked = 0
		for range 2 {
			if full, err := name.Full(discover); full != "store:disk" || err != nil || asked != 1 {
				t.Errorf("%s: got %q, %v, after %d discoveries", typed, full, err, asked)
			}
		}
	}
	if _, err := NewName("absent", false).Full(discover); !errors.Is(err, ErrNotFound) {
		t.Errorf("got %v", err)
	}
}
