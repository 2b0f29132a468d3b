package file_test

import (
	"errors"
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/file"
	"github.com/millrace-storage/millrace/volume/volumetest"
)

var device = flag.String("device", "", "also test this block device, and destroy its contents")

func open(t *testing.T, path string, options file.Options) *file.File {
	f, err := file.Open(path, options)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestConformance(t *testing.T) {
	kinds := map[string]func(*testing.T) volume.Volume{
		"file": func(t *testing.T) volume.Volume {
			return open(t, testbed.SparseFile(t, "", volumetest.MinSize), file.Options{})
		},
		"direct": func(t *testing.T) volume.Volume {
			return open(t, testbed.SparseFile(t, "", volumetest.MinSize), file.Options{Direct: true})
		},
		"tmpfs": func(t *testing.T) volume.Volume {
			return open(t, testbed.SparseFile(t, "/dev/shm", volumetest.MinSize), file.Options{})
		},
	}
	if *device != "" {
		kinds = map[string]func(*testing.T) volume.Volume{"device": func(t *testing.T) volume.Volume { return open(t, *device, file.Options{}) }}
	}
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) { volumetest.Run(t, kind, volumetest.Options{}) })
	}
}

func TestDiscardFreesSpaceAndReadingAHoleTakesNone(t *testing.T) {
	for _, dir := range []string{"", "/dev/shm"} {
		path := testbed.SparseFile(t, dir, 4<<20)
		f := open(t, path, file.Options{})
		_, err := f.WriteAt(testbed.Bytes(1, 4<<20), 0)
		testbed.Must(t, errors.Join(err, f.Flush(), f.Discard(1<<20, 3<<20), f.Flush()))
		if f.Mapped(1<<20, 4096) != nil {
			t.Error("a hole is mapped")
		}
		info, err := os.Stat(path)
		testbed.Must(t, err)
		if used := 512 * info.Sys().(*syscall.Stat_t).Blocks; used > 2<<20 || info.Size() != 4<<20 {
			t.Errorf("in %q: %d of %d bytes are in use", dir, used, info.Size())
		}
	}
}

func TestAFileIsNeverCreatedOrExtended(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	if _, err := file.Open(missing, file.Options{}); !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	if _, err := os.Stat(missing); err == nil {
		t.Fatal("it was created")
	}
	path := testbed.SparseFile(t, "", 4096)
	if n, err := open(t, path, file.Options{}).WriteAt(make([]byte, 1024), 3584); n != 0 || err == nil {
		t.Fatalf("wrote %d bytes: %v", n, err)
	}
}

func TestOnlyReadersShareAFile(t *testing.T) {
	for _, c := range []struct{ first, second, allowed bool }{{true, true, true}, {true, false, false}, {false, true, false}, {false, false, false}} {
		path := testbed.SparseFile(t, "", 4096)
		open(t, path, file.Options{ReadOnly: c.first})
		f, err := file.Open(path, file.Options{ReadOnly: c.second})
		if (err == nil) != c.allowed || err != nil && !strings.Contains(err.Error(), "locked") {
			t.Errorf("%+v: %v", c, err)
		}
		if err == nil {
			_ = f.Close()
		}
	}
}
