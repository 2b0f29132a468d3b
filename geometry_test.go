package millrace_test

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
)

type describedVolume struct {
	*spyVolume
	geometry volume.Geometry
}

func (v describedVolume) Geometry() volume.Geometry { return v.geometry }

func TestHostsLearnTheBlockSizes(t *testing.T) {
	device := func(logical, physical int) millrace.Volume {
		return millrace.Volume{Backend: describedVolume{newSpyVolume(1 << 20), volume.Geometry{BlockSize: logical, PhysicalBlockSize: physical}}}
	}
	onEveryScheme(t, func(t *testing.T, scheme string) {
		for name, c := range map[string]struct {
			millrace.Volume
			logical, physical int
		}{
			"a file":         {millrace.Volume{Source: testbed.SparseFile(t, "", 1<<20)}, 512, 512},
			"a file, as 4Kn": {millrace.Volume{Source: testbed.SparseFile(t, "", 1<<20), BlockSize: 4096}, 4096, 4096},
			"4Kn":            {device(4096, 4096), 4096, 4096},
			"512e":           {device(512, 4096), 512, 4096},
			"a zvol":         {device(512, 16<<10), 512, 16 << 10},
		} {
			_, url := serveDisk(t, scheme, c.Volume)
			if info := testbed.Open(t, url).Info(); info.BlockSize != c.logical || info.PhysicalBlockSize != c.physical || info.Size != 1<<20 {
				t.Errorf("%s: %+v", name, info)
			}
		}
	})
}

func TestEveryHostLearnsOfGrowthAndShrinkingIsRefused(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		server, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		hosts := []*millrace.Device{testbed.Open(t, url), testbed.Open(t, asSecondHost(url))}
		resized, round := inBackground(func() error { return server.Resize("disk", 2<<20) }), uint64(0)
		testbed.Eventually(t, "both hosts know", func() bool {
			round++
			mustWrite(t, hosts[0], testbed.Bytes(round, 4096), 0)
			mustHold(t, hosts[1], testbed.Bytes(round, 4096), 0)
			return hosts[0].Size() == 2<<20 && hosts[1].Size() == 2<<20
		})
		testbed.Must(t, <-resized)
		if err := server.Resize("disk", 1<<20); err == nil || !strings.Contains(err.Error(), "hosts may have data there") {
			t.Errorf("shrinking gave %v", err)
		}
		mustWrite(t, hosts[0], testbed.Bytes(0, 4096), 2<<20-4096)
		mustHold(t, hosts[1], testbed.Bytes(0, 4096), 2<<20-4096)
	})
}

func TestAFileInMemoryThatIsCutShortFailsOnlyItsReads(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		v := fileVolume(t, scheme, "disk", "/dev/shm")
		_, url := serveDisk(t, scheme, v)
		device, data := testbed.Open(t, url), testbed.Bytes(1, 256<<10)
		mustWrite(t, device, data, 0)
		testbed.Must(t, os.Truncate(v.Source, 4096))
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		if _, err := device.ReadAtContext(ctx, make([]byte, len(data)), 0); err == nil || ctx.Err() != nil {
			t.Errorf("reading what is gone gave %v", err)
		}
		mustHold(t, device, data[:4096], 0)
	})
}
