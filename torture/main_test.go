package torture

import (
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	_ "github.com/millrace-storage/millrace/hardware"
	"github.com/millrace-storage/millrace/internal/testbed"
)

var (
	seed = flag.Uint64("seed", 1, "what the scripts and faults derive from; the default with -long is random")
	long = flag.Bool("long", false, "run at length")
	card = flag.String("card", "", "use the RDMA protocols alone, on the card that has this address")
	ceph = flag.Bool("ceph", false, "use Ceph alone: CEPH_CONF names a throw-away cluster from lab/lib/ceph-cluster")

	scratch = flag.String("scratch", "", "OVERWRITE this block device of 128 MiB, for faults under a real file system")
)

func TestMain(m *testing.M) {
	if orders := os.Getenv(childVariable); orders != "" {
		serveAsChild(orders)
	}
	flag.Parse()
	chosen := false
	flag.Visit(func(f *flag.Flag) { chosen = chosen || f.Name == "seed" })
	if *long && !chosen {
		*seed = rand.Uint64N(1e9)
	}
	fmt.Println("seed", *seed)
	os.Exit(m.Run())
}

// amount chooses how much to do.
func amount(briefly, atLength int) int {
	if *long {
		return atLength
	}
	return briefly
}

// randomFor returns a source that depends only on the seed and a name.
func randomFor(name string) *rand.Rand {
	var key [32]byte
	for i, c := range fmt.Appendf(nil, "%d %s", *seed, name) {
		key[i%len(key)] += c
	}
	return rand.New(rand.NewChaCha8(key))
}

// configFor serves volumes, and logs nothing: the faults would fill the output.
func configFor(volumes ...millrace.Volume) millrace.Config {
	config := millrace.Config{Volumes: volumes, Logger: slog.New(slog.DiscardHandler)}
	if *card != "" {
		config.Listen, config.Allow, config.Fabric = []string{*card}, []string{*card}, "hardware"
	}
	return config
}

// schemesOf lists the URL schemes under which a server offers a source.
func schemesOf(t *testing.T, source string) (schemes []string) {
	config := configFor(millrace.Volume{Source: source})
	config.Ports, config.StateDir = testbed.FreePorts(), t.TempDir()
	server, err := millrace.Serve(t.Context(), config)
	testbed.Must(t, err)
	for _, endpoint := range server.Endpoints() {
		if *card == "" || endpoint.Fabric == "hardware" {
			schemes = append(schemes, endpoint.Scheme)
		}
	}
	testbed.Must(t, server.Close(t.Context()))
	if len(schemes) == 0 {
		t.Fatalf("nothing serves %s", source)
	}
	return schemes
}

func diskSchemes(t *testing.T) []string { return schemesOf(t, "null:1M") }
func allSchemes(t *testing.T) []string {
	return slices.Concat(diskSchemes(t), schemesOf(t, t.TempDir()))
}
func isNFS(scheme string) bool { return strings.HasPrefix(scheme, "nfs") }

// fileVolume serves a file as a disk, or for NFS its folder.
func fileVolume(scheme, name, path string) millrace.Volume {
	if isNFS(scheme) {
		return millrace.Volume{Name: name, Source: filepath.Dir(path), NoRootSquash: true}
	}
	return millrace.Volume{Name: name, Source: path}
}

const fileName = "disk.img"

func createFile(dir string) (string, error) {
	path := filepath.Join(dir, fileName)
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return "", err
	}
	return path, os.Truncate(path, diskSize)
}

func urlOf(server *millrace.Server, scheme, name string) string {
	if isNFS(scheme) {
		return server.URL(scheme, name) + "/" + fileName
	}
	return server.URL(scheme, name)
}

// leaveNothing checks, after everything that the test starts from here on has been closed, that descriptors
// and goroutines are back at their baseline.
func leaveNothing(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		testbed.Must(t, err)
		return len(entries)
	}
	openBefore, runningBefore := descriptors(), runtime.NumGoroutine()
	t.Cleanup(func() {
		testbed.Eventually(t, "descriptors are closed", func() bool { return descriptors() <= openBefore })
		testbed.Eventually(t, "goroutines have ended", func() bool { return runtime.NumGoroutine() <= runningBefore })
	})
}

// mustFreeBuffers is for a server whose hosts have left.
func mustFreeBuffers(t *testing.T, server *millrace.Server) {
	testbed.Eventually(t, "buffers are free", func() bool {
		return !slices.ContainsFunc(server.Vectors(), func(v millrace.VectorStats) bool { return v.BufferBytes != 0 })
	})
}
