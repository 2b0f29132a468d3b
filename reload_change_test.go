package millrace_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume/file"
)

// reloadable is a server with the Config that a test edits.
type reloadable struct {
	*millrace.Server
	t      *testing.T
	config millrace.Config
}

func serveReloadable(t *testing.T, config millrace.Config) *reloadable {
	t.Helper()
	config.Name, config.StateDir, config.Ports, config.Engine.Vectors = "test", t.TempDir(), testbed.FreePorts(), 2
	return &reloadable{testbed.Serve(t, config), t, config}
}

// reload expects changes, each written as "VOLUME KIND".
func (r *reloadable) reload(want ...string) {
	r.t.Helper()
	changes, err := r.Reload(r.t.Context(), r.config)
	testbed.Must(r.t, err)
	var got []string
	for _, c := range changes {
		got = append(got, strings.TrimSpace(c.Volume+" "+string(c.Kind)))
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("changes: got %q, want %q", got, want)
	}
}

func (r *reloadable) open(name, suffix string) *millrace.Device {
	r.t.Helper()
	return testbed.Open(r.t, r.URL("nvme+tcp", name)+suffix)
}

// keepBusy does verified I/O until the test ends, which fails on any error or any reconnection.
func (r *reloadable) keepBusy(name string) {
	device, done := r.open(name, ""), make(chan struct{})
	before := sessionsOf(r.Server, name)
	go func() {
		defer close(done)
		got := make([]byte, 4096)
		for i := uint64(0); i == 0 || r.t.Context().Err() == nil; i++ {
			want := testbed.Bytes(i, len(got))
			_, writeErr := device.WriteAt(want, 0)
			_, readErr := device.ReadAt(got, 0)
			if err := errors.Join(writeErr, readErr); err != nil || !bytes.Equal(got, want) {
				r.t.Errorf("I/O %d on %s went wrong: %v", i, name, err)
				return
			}
		}
	}()
	r.t.Cleanup(func() {
		if <-done; !slices.Contains(sessionsOf(r.Server, name), slices.Max(before)) {
			r.t.Errorf("the host of %s was disconnected", name)
		}
	})
}

func sparseImage(t *testing.T, path string, size int64) string {
	t.Helper()
	f, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o600)
	testbed.Must(t, err)
	testbed.Must(t, errors.Join(f.Truncate(size), f.Close()))
	return path
}

func TestReloadAddsGrowsAndRemovesUnderIO(t *testing.T) {
	t.Parallel()
	path := sparseImage(t, filepath.Join(t.TempDir(), "file.img"), 1<<20)
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: path}, {Source: "mem:1M"}}})
	r.keepBusy("mem")
	r.reload()

	r.config.Volumes = append(r.config.Volumes, millrace.Volume{Name: "new", Source: "mem:2M"})
	r.reload("new added")
	if size := r.open("new", "").Size(); size != 2<<20 {
		t.Errorf("the new volume has %d bytes", size)
	}

	device := r.open("file", "")
	sparseImage(t, path, 3<<20)
	r.config.Volumes[1].Source = "mem:4M"
	r.reload("file grown", "mem grown")
	testbed.Eventually(t, "the host sees the new size", func() bool { return device.Size() == 3<<20 })

	r.config.Volumes = r.config.Volumes[1:]
	r.reload("file removed")
	released, err := file.Open(path, file.Options{})
	testbed.Must(t, err)
	testbed.Must(t, released.Close())
	r.reload()
}

func TestReloadRevokesOnlyWhomItShould(t *testing.T) {
	t.Parallel()
	const kept, revoked = "nqn.2027-01.example:kept", "nqn.2027-01.example:revoked"
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M", Allow: []string{kept, revoked}}}})
	r.open("mem", "?hostnqn="+kept)
	before := sessionsOf(r.Server, "mem")
	r.open("mem", "?hostnqn="+revoked)
	r.config.Volumes[0].Allow[1] = "nqn.2027-01.example:another" // in place: the server must have its own copy
	r.reload("mem access changed")
	if now := sessionsOf(r.Server, "mem"); !slices.Equal(now, before) {
		t.Fatalf("sessions: got %v, want %v", now, before)
	}

	r.config.Allow, r.config.Volumes[0].Allow = []string{"192.0.2.1"}, nil
	r.reload("mem access changed")
	if now := sessionsOf(r.Server, "mem"); len(now) > 0 {
		t.Fatalf("sessions %v outlived their address rule", now)
	}
}

func TestReloadOfASecretDisconnectsNobody(t *testing.T) {
	t.Parallel()
	const first, second = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:", "DHHC-1:01:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M", Secrets: millrace.Secrets{NVMeHostKey: first}}}})
	withKey := func(key string) string {
		path := filepath.Join(t.TempDir(), "key")
		testbed.Must(t, os.WriteFile(path, []byte(key), 0o600))
		return "?host_key_file=" + path
	}
	device := r.open("mem", withKey(first))
	before := sessionsOf(r.Server, "mem")
	r.config.Volumes[0].Secrets.NVMeHostKey = second
	r.reload("mem access changed")
	_, err := device.ReadAt(make([]byte, 512), 0)
	if now := sessionsOf(r.Server, "mem"); err != nil || !slices.Equal(now, before) {
		t.Fatalf("a new secret disturbed a host: %v, sessions %v", err, now)
	}
	if stale, err := millrace.Open(t.Context(), r.URL("nvme+tcp", "mem")+withKey(first)); err == nil {
		t.Error("the old secret still gets in", stale.Close())
	}
	r.open("mem", withKey(second))
}

func TestReloadFindsAccentsInEitherEncoding(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	sparseImage(t, dir+"/caf\u00e9 1.img", 1<<20)
	sparseImage(t, dir+"/cafe\u0301 2.img", 1<<20)
	r := serveReloadable(t, millrace.Config{})
	r.config.Volumes = []millrace.Volume{{Name: "a", Source: dir + "/cafe\u0301 1.img"}, {Name: "b", Source: dir + "/caf\u00e9 2.img"}}
	r.reload("a added", "b added")
}

func TestReloadIsRefusedWhole(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	fresh := sparseImage(t, filepath.Join(dir, "fresh.img"), 1<<20)
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:2M"}, {Name: "spare", Source: "mem:1M"}}})
	endpoints := r.Endpoints()
	r.keepBusy("mem")
	added := func(v millrace.Volume) func(*millrace.Config) {
		return func(c *millrace.Config) { c.Volumes = append(c.Volumes, v) }
	}
	for _, bad := range []struct {
		key, cause string
		edit       func(*millrace.Config)
	}{
		{"volume.2.source", "no such file", added(millrace.Volume{Source: filepath.Join(dir, "absent")})},
		{"volume.2.source", "same source", added(millrace.Volume{Name: "twice", Source: fresh})},
		{"volume.2.name", "two volumes", added(millrace.Volume{Name: "MEM", Source: "null:1M"})},
		{"volume.2.allow.1", "cannot allow", added(millrace.Volume{Source: "null:1M", Allow: []string{"any", "10.0.0"}})},
		{"volume.2.disk.0.lun", "LUN", added(millrace.Volume{Source: "null:1M", Disks: []millrace.Disk{{Source: "mem:1M"}}})},
		{"volume.2.secrets.nvme_host_key", "DHHC", added(millrace.Volume{Source: "null:1M", Secrets: millrace.Secrets{NVMeHostKey: "hunter2"}})},
		{"volume.0.source", "cannot shrink", func(c *millrace.Config) { c.Volumes[0].Source = "mem:1M" }},
		{"volume.0.source", "cannot change", func(c *millrace.Config) { c.Volumes[0].Name, c.Volumes[0].Source = "mem", "null:2M" }},
		{"volume.0.block_size", "cannot change", func(c *millrace.Config) { c.Volumes[0].BlockSize = 4096 }},
		{"volume.0.allow", "address rule", func(c *millrace.Config) { c.Listen = []string{"192.0.2.1"} }},
		{"listen.1", "of this machine", func(c *millrace.Config) {
			c.Listen, c.Allow = []string{"127.0.0.1", "192.0.2.77"}, []string{"127.0.0.1"}
		}},
		{"engine", "restart", func(c *millrace.Config) { c.Engine.Vectors++ }},
	} {
		config := r.config
		config.Volumes = []millrace.Volume{r.config.Volumes[0], {Source: fresh}} // one added, one removed
		bad.edit(&config)
		_, err := r.Reload(t.Context(), config)
		if blamed, ok := errors.AsType[*millrace.ConfigError](err); !ok || blamed.Key != bad.key || !strings.Contains(err.Error(), bad.cause) {
			t.Errorf("got %#v (%v), want %s: %s", err, err, bad.key, bad.cause)
		}
		if !slices.Equal(r.Endpoints(), endpoints) {
			t.Fatalf("%s: the endpoints changed to %v", bad.key, r.Endpoints())
		}
	}
	testbed.Must(t, r.Add(t.Context(), millrace.Volume{Source: fresh})) // no refusal has left it locked
}

func TestReloadMovesListeners(t *testing.T) {
	t.Parallel()
	r := serveReloadable(t, millrace.Config{Protocols: []string{"nvme"}, Volumes: []millrace.Volume{{Source: "mem:1M"}}})
	r.keepBusy("mem")
	r.config.Listen = []string{"127.0.0.2"}
	r.reload("addresses changed")
	if all := r.Endpoints(); len(all) != 2 || !strings.Contains(all[0].URL, "127.0.0.2") {
		t.Fatalf("endpoints: %v", all)
	}
	r.open("mem", "")
}

func TestReloadOrderChangesNoIdentity(t *testing.T) {
	t.Parallel()
	one, seven := millrace.Disk{LUN: 1, Source: "null:2M"}, millrace.Disk{LUN: 7, Source: "null:3M"}
	a, b := millrace.Volume{Name: "a", Source: "null:1M", Disks: []millrace.Disk{one, seven}}, millrace.Volume{Name: "b", Source: "null:1M"}
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{a, b}})
	a.Disks = []millrace.Disk{seven, one}
	r.config.Volumes = []millrace.Volume{b, a}
	restarted := serveReloadable(t, r.config)
	r.reload()
	if before, after := r.Status().Volumes, restarted.Status().Volumes; !reflect.DeepEqual(before, after) {
		t.Errorf("got %v, want %v", after, before)
	}
	// Hosts store these.
	for namespace, want := range map[string]string{"/1": "99399342-ed1e-5d02-a2dc-f559d6c3e955 1048576", "/8": "8dd185ce-a063-5d95-a00c-a37208eccfba 3145728"} {
		if info := r.open("a", namespace).Info(); fmt.Sprint(info.ID, " ", info.Size) != want {
			t.Errorf("namespace %s: got %s %d, want %s", namespace, info.ID, info.Size, want)
		}
	}

	r.config.Volumes[1].Disks = []millrace.Disk{seven, {LUN: 2, Source: "null:1M"}}
	r.reload("a:2 added", "a:1 removed")
	testbed.Must(t, r.Resize("a:7", 5<<20))
	if size := r.open("a", "/8").Size(); size != 5<<20 {
		t.Errorf("LUN 7 has %d bytes", size)
	}
}

func TestReloadCallsAreIdempotent(t *testing.T) {
	t.Parallel()
	r := serveReloadable(t, millrace.Config{})
	for range 2 {
		testbed.Must(t, r.Add(t.Context(), millrace.Volume{Source: "mem:1M"}))
		testbed.Must(t, r.Resize("mem", 2<<20))
	}
	if err := r.Add(t.Context(), millrace.Volume{Name: "mem", Source: "null:1M"}); err == nil {
		t.Error("another volume took the name")
	}
	if v := r.Status().Volumes; len(v) != 1 || v[0].Disks[0].Size != 2<<20 {
		t.Errorf("volumes: %v", v)
	}
	for range 2 {
		testbed.Must(t, r.Remove(t.Context(), "mem"))
	}
	if v := r.Status().Volumes; len(v) != 0 {
		t.Errorf("volumes: %v", v)
	}
}

func TestReloadFillsGaps(t *testing.T) {
	t.Parallel()
	late := filepath.Join(t.TempDir(), "late.img")
	config := millrace.Config{
		Listen: []string{"127.0.0.1", "192.0.2.77", "absent0"}, Allow: []string{"127.0.0.1"}, Protocols: []string{"nvme"},
		Volumes: []millrace.Volume{{Source: late}, {Source: "mem:1M"}}, Name: "test", StateDir: t.TempDir(), Ports: testbed.FreePorts(),
	}
	if server, err := millrace.Serve(t.Context(), config); err == nil {
		t.Fatal("a server that is not patient started with gaps", server.Close(t.Context()))
	}
	config.Patient = true
	r := serveReloadable(t, config)
	r.keepBusy("mem")
	if gaps := r.Status().Gaps; len(gaps) != 3 {
		t.Fatalf("gaps: %v", gaps)
	}
	early := strings.TrimSuffix(r.URL("nvme+tcp", "mem"), "mem") + "nqn.2027-01.local.millrace:test:late"
	if _, err := millrace.Open(t.Context(), early); err == nil || !strings.Contains(err.Error(), "busy") {
		t.Errorf("a host that came early was not told to retry: %v", err)
	}
	r.reload("waiting", "late waiting", "waiting")

	sparseImage(t, late, 1<<20)
	testbed.Eventually(t, "the late volume is served", func() bool { return len(r.Status().Gaps) == 2 })
	r.open("late", "")
}
