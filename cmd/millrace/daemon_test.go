package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// operate runs a command in this process.
func operate(ctx context.Context, args ...string) (string, error) {
	var out strings.Builder
	root := newRoot()
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(io.Discard)
	err := root.ExecuteContext(ctx)
	return out.String(), err
}

func TestOperatingTwoServersWithOneStateFolder(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("STATE_DIRECTORY", dir)
	path := filepath.Join(dir, "millrace.toml")
	configure := func(volumes string) {
		text := "name = 'a'\nprotocols = ['nvme']\nports.nvme = 0\nengine.vectors = 1\n" + volumes
		testbed.Must(t, os.WriteFile(path+".new", []byte(text), 0o600))
		testbed.Must(t, os.Rename(path+".new", path))
	}
	expect := func(want string, args ...string) {
		t.Helper()
		if out, err := operate(t.Context(), append(args, "--state-dir", dir)...); !strings.Contains(fmt.Sprint(out, err), want) {
			t.Fatalf("%s: got %q, %v; want %q", args, out, err, want)
		}
	}
	status := func(name string) (r report) {
		if out, err := operate(t.Context(), "status", "--json", "--state-dir", dir, "--name", name); err == nil {
			testbed.Must(t, json.Unmarshal([]byte(out), &r))
		}
		return r
	}
	expect("no running server", "status")

	configure("")
	for _, args := range [][]string{{"--config", path}, {"null:1M", "--name", "b", "--protocols", "nvme", "--port", "nvme=0", "--vectors", "2", "--read-only"}} {
		ended := make(chan error, 1)
		go func() {
			_, err := operate(t.Context(), append([]string{"serve"}, args...)...)
			ended <- err
		}()
		t.Cleanup(func() { testbed.Must(t, <-ended) })
	}
	testbed.Eventually(t, "both answer", func() bool { return len(status("a").Vectors) == 1 && len(status("b").Vectors) == 2 })
	expect("2 servers are running", "status")
	expect("null:1M (read-only)", "status", "--name", "b")
	expect("LATENCY", "top", "--name", "b", "--interval", "100ms")

	configure("[[volume]]\nsource = 'mem:1M'\n")
	expect("mem: added\nnvme+rdma://127.0.0.1:", "reload", "--config", path)
	expect("Nothing has changed", "reload", "--config", path)
	configure("[[volume]]\nsource = 'absent.img'\n")
	expect("millrace.toml:6: cannot use", "reload", "--config", path)
	configure("metrics = '127.0.0.1:0'\n")
	expect("millrace.toml:5: a change to metrics needs a restart", "reload", "--config", path)
	expect("mem:1M", "status", "--config", path)

	configure("[[volume]]\nsource = 'mem:2M'\n")
	testbed.Must(t, unix.Kill(os.Getpid(), unix.SIGHUP))
	testbed.Eventually(t, "SIGHUP has grown the volume", func() bool { return status("a").Volumes[0].Disks[0].Size == 2<<20 })
}

func TestTopFitsAnyHostsIntoATerminal(t *testing.T) {
	reportAt := func(seconds uint64) report {
		v := millrace.VolumeStatus{Name: strings.Repeat("v", 64)}
		for i := range uint64(50) {
			v.Hosts = append(v.Hosts, millrace.HostStatus{
				Session: i, Name: "nqn.\x1b[2J\n" + strings.Repeat("日", 70), Address: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), Protocol: "nvme+rdma",
				Reads: 100 * i * seconds, Busy: time.Duration(100*i*seconds) * 250 * time.Microsecond,
			})
		}
		return report{Uptime: time.Duration(seconds) * time.Second, Volumes: []millrace.VolumeStatus{v}, Vectors: make([]millrace.VectorStats, 64)}
	}
	for _, width := range []int{80, 400} {
		lines := (&top{before: reportAt(1), now: reportAt(3), width: width, height: 24}).lines()
		screen := strings.Join(lines, "\n")
		for _, line := range lines {
			if len(lines) > 24 || ansi.StringWidth(line) > width || strings.ContainsAny(line, "\x1b\n") {
				t.Fatalf("at width %d:\n%s", width, screen)
			}
		}
		if busiest := strings.Join(strings.Fields(lines[6]), " "); !strings.HasPrefix(busiest, "10.0.0.49") || !strings.HasSuffix(busiest, "4900 0 B 0 B 250 µs 0") {
			t.Errorf("the busiest host is not first, with its rate and latency:\n%s", screen)
		}
	}
}
