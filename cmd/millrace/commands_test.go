package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/doctor"
	"github.com/millrace-storage/millrace/internal/load"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// forgetful is a volume that calls onWrite in place of keeping anything.
type forgetful struct{ onWrite func() }

func (forgetful) ReadAt(p []byte, _ int64) (int, error)    { clear(p); return len(p), nil }
func (f forgetful) WriteAt(p []byte, _ int64) (int, error) { f.onWrite(); return len(p), nil }
func (forgetful) Size() int64                              { return 1 << 20 }
func (forgetful) Flush() error                             { return nil }

func TestAnInterruptedBenchClaimsNoVerification(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Name: "disk", Backend: &forgetful{interrupt}}}})
	out, err := operate(ctx, "bench", server.URL("nvme+tcp", "disk"), "--rw", "write", "--verify", "--force", "--time", "1h")
	if err == nil || strings.Contains(out, "verified") {
		t.Errorf("got %q, %v", out, err)
	}
}

func TestBenchDrivesTheQueuesThatTheURLAsksFor(t *testing.T) {
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Source: "null:1M"}}})
	// At this rate each queue has time for only its first request.
	out, err := operate(t.Context(), "bench", server.URL("nvme+tcp", "null")+"?nr_io_queues=3", "--rate", "1", "--time", "1ms", "--json")
	testbed.Must(t, err)
	var result load.Result
	if testbed.Must(t, json.Unmarshal([]byte(out), &result)); result.Requests != 3 {
		t.Errorf("got %s", out)
	}
}

func TestRunKeepsTheStatusOfACommandThatStopsCleanly(t *testing.T) {
	ready := filepath.Join(t.TempDir(), "ready")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ended := make(chan error, 1)
	go func() {
		ended <- runWhileServing(ctx, `trap 'exit 0' TERM; : >"$READY"; while :; do sleep 0.01; done`, []string{"READY=" + ready})
	}()
	testbed.Eventually(t, "the command runs", func() bool { _, err := os.Stat(ready); return err == nil })
	stop()
	testbed.Must(t, <-ended)
}

func TestDoctorChecksOnlyThePortsThatTheVolumesNeed(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer taken.Close()
	dir := t.TempDir()
	t.Setenv("STATE_DIRECTORY", dir)
	path := filepath.Join(dir, "millrace.toml")
	for _, c := range []struct {
		protocol, source string
		needed           bool
	}{{"nfs", "mem:1M", false}, {"nfs", dir, true}, {"nfs", "missing", true}, {"nvme", dir, false}, {"nvme", "mem:1M", true}} {
		ports := map[string]int{"nvme": 0, "nfs": 0, c.protocol: taken.Addr().(*net.TCPAddr).Port}
		text := fmt.Sprintf("protocols = ['nvme', 'nfs']\nports = { nvme = %d, nfs = %d, 'nfs+rdma' = 0 }\n[[volume]]\nsource = '%s'", ports["nvme"], ports["nfs"], c.source)
		testbed.Must(t, os.WriteFile(path, []byte(text), 0o600))
		findings := checkConfiguration(t.Context(), path)
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Check == "port" && f.Verdict == doctor.Problem }) != c.needed {
			t.Errorf("%+v: %v", c, findings)
		}
	}
}

func TestJSONHoldsNothingThatATerminalWouldActOn(t *testing.T) {
	const name = "nqn.\x1b[2J\u009b2J\x7f\u202e\U000e0041 日本"
	var out strings.Builder
	testbed.Must(t, printJSON(&out, []string{name}))
	var back []string
	testbed.Must(t, json.Unmarshal([]byte(out.String()), &back))
	if flat := strings.ReplaceAll(out.String(), "\n", ""); printable(flat) != flat || back[0] != name || !strings.Contains(flat, "日本") {
		t.Errorf("got %q", out.String())
	}
}
