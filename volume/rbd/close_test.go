package rbd

import "testing"

func TestASecondCloseDoesNothing(t *testing.T) {
	image := &Image{closing: make(chan struct{})}
	for range 2 {
		if err := image.Close(); err != nil {
			t.Fatal(err)
		}
	}
}
