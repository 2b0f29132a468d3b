package rbd

import "testing"

// Gateways of different releases share an image, and would otherwise take the same seat.
func TestSeatsNeverChange(t *testing.T) {
	if first, last := lockName(0), lockName(seats-1); first != "millrace.seat.0" || last != "millrace.seat.31" {
		t.Errorf("the locks are %s to %s", first, last)
	}
}
