package memory_test

import (
	"testing"

	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/memory"
	"github.com/millrace-storage/millrace/volume/volumetest"
)

func TestRAM(t *testing.T) {
	volumetest.Run(t, func(t *testing.T) volume.Volume {
		v, err := memory.New(volumetest.MinSize)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = v.Close() })
		return v
	}, volumetest.Options{})
}

func TestNull(t *testing.T) {
	volumetest.Run(t, func(*testing.T) volume.Volume { return memory.NewNull(volumetest.MinSize) }, volumetest.Options{Forgetful: true})
}
