package millrace_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func serveSCSI(t *testing.T, config millrace.Config) *millrace.Server {
	if config.Protocols = []string{"srp", "iscsi"}; config.Volumes == nil {
		config.Volumes = []millrace.Volume{{Name: "disk", Source: "mem:8M"}}
	}
	return testbed.Serve(t, config)
}

func checkSCSIRoundTrips(t *testing.T, device *millrace.Device) {
	t.Helper()
	for _, size := range []int{512, 8192, 8704, 65536, 66048, 3 << 20} {
		data, got := testbed.Bytes(uint64(size), size), make([]byte, size)
		_, err := device.WriteAt(data, 512)
		testbed.Must(t, err)
		if _, err = device.ReadAt(got, 512); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("%d bytes came back changed (%v)", size, err)
		}
	}
}

func TestSCSIRoundTripsAroundTheImmediateLimits(t *testing.T) {
	server := serveSCSI(t, millrace.Config{})
	iscsi := server.URL("iscsi", "disk")
	for _, url := range []string{
		server.URL("srp", "disk") + "?nr_io_queues=2", server.URL("iser", "disk") + "/0", iscsi,
		iscsi + "?header_digest", iscsi + "?data_digest", iscsi + "?header_digest&data_digest",
	} {
		checkSCSIRoundTrips(t, testbed.Open(t, url))
	}
}

func TestSCSINamesWhatIsMissing(t *testing.T) {
	server := serveSCSI(t, millrace.Config{})
	for _, scheme := range []string{"srp", "iser", "iscsi"} {
		for _, suffix := range []string{"2", "/1"} {
			if _, err := millrace.Open(context.Background(), server.URL(scheme, "disk")+suffix); !errors.Is(err, initiator.ErrNotFound) {
				t.Errorf("%s, disk%s: %v", scheme, suffix, err)
			}
		}
	}
}

type scsiLog struct {
	sync.Mutex
	strings.Builder
}

func (l *scsiLog) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.Builder.Write(p)
}

func TestSCSICHAP(t *testing.T) {
	const (
		own    = "MILLRACE_CHAP_USER=host\nMILLRACE_CHAP_SECRET=hush-of-the-host\n"
		mutual = "MILLRACE_MUTUAL_CHAP_USER=server\nMILLRACE_MUTUAL_CHAP_SECRET=hush-of-the-server\n"
	)
	var said scsiLog
	oneWay := millrace.Secrets{CHAPUser: "host", CHAPSecret: "hush-of-the-host"}
	bothWays := oneWay
	bothWays.MutualCHAPUser, bothWays.MutualCHAPSecret = "server", "hush-of-the-server"
	server := serveSCSI(t, millrace.Config{Logger: slog.New(slog.NewTextHandler(&said, nil)), Volumes: []millrace.Volume{
		{Name: "open", Source: "mem:1M"}, {Name: "one", Source: "mem:1M", Secrets: oneWay}, {Name: "both", Source: "mem:1M", Secrets: bothWays},
	}})
	try := func(url string, admitted bool) {
		t.Helper()
		device, err := millrace.Open(context.Background(), url)
		if fmt.Fprintln(&said, err); err == nil {
			testbed.Must(t, device.Close())
		}
		if admitted && err != nil || !admitted && !errors.Is(err, initiator.ErrDenied) {
			t.Errorf("%s: %v", url, err)
		}
	}
	for _, c := range []struct {
		volume, secrets string
		admitted        bool
	}{
		{"open", own, true}, {"one", own, true}, {"both", own, true}, {"both", own + mutual, true},
		{"one", strings.Replace(own, "-host", "-guest", 1), false}, {"one", strings.Replace(own, "=host", "=guest", 1), false},
		{"open", own + mutual, false}, {"one", own + mutual, false}, {"both", own + strings.Replace(mutual, "-server", "-other", 1), false},
	} {
		file := filepath.Join(t.TempDir(), "secrets")
		testbed.Must(t, os.WriteFile(file, []byte(c.secrets), 0o600))
		for _, scheme := range []string{"iscsi", "iser"} {
			try(server.URL(scheme, c.volume)+"?secrets_file="+file, c.admitted)
		}
	}
	try(server.URL("iscsi", "one"), false)
	t.Setenv("MILLRACE_CHAP_USER", oneWay.CHAPUser)
	t.Setenv("MILLRACE_CHAP_SECRET", oneWay.CHAPSecret)
	try(server.URL("iscsi", "one"), true)
	try(strings.TrimSuffix(server.URL("srp", "open"), "open")+"one", false)

	fmt.Fprint(&said, server.Endpoints())
	said.Lock()
	defer said.Unlock()
	if strings.Contains(said.String(), "hush") {
		t.Errorf("a secret was shown: %s", said.String())
	}
}

func TestSCSISessionsSpreadEvenlyOverTheVectors(t *testing.T) {
	const sessions, vectors = 64, 4
	server := serveSCSI(t, millrace.Config{Engine: millrace.Engine{Vectors: vectors}})
	client := &millrace.Client{Engine: millrace.Engine{Vectors: vectors}}
	url := strings.TrimSuffix(server.URL("iser", "disk"), "disk") + "iqn.2027-01.local.millrace:test:disk"
	var devices []*millrace.Device
	count := func(stats []millrace.VectorStats) (total int) {
		for _, v := range stats {
			total += v.Connections
		}
		return total
	}
	for round := range 4 {
		for len(devices) < sessions {
			device, err := client.Open(context.Background(), url)
			testbed.Must(t, err)
			t.Cleanup(func() { _ = device.Close() })
			devices = append(devices, device)
		}
		for end, stats := range map[string][]millrace.VectorStats{"initiator": client.Vectors(), "target": server.Vectors()} {
			if slices.ContainsFunc(stats, func(v millrace.VectorStats) bool { return v.Connections != sessions/vectors || v.CQs > 1 }) {
				t.Fatalf("round %d, at the %s: %+v", round, end, stats)
			}
		}
		leaving := 0 // every fourth, which at first empties one vector, and then other strides
		devices = slices.DeleteFunc(devices, func(d *millrace.Device) bool {
			if leaving++; leaving%(vectors+round) != 0 {
				return false
			}
			testbed.Must(t, d.Close())
			return true
		})
		testbed.Eventually(t, "the closed sessions are gone", func() bool { return count(server.Vectors()) == len(devices) })
	}
}

func TestSRPReceiveMemoryIsTheSameFor1And500Channels(t *testing.T) {
	server := serveSCSI(t, millrace.Config{Engine: millrace.Engine{Vectors: 1}})
	testbed.Open(t, server.URL("srp", "disk"))
	one := server.Vectors()[0]
	checkSCSIRoundTrips(t, testbed.Open(t, server.URL("srp", "disk")+"?nr_io_queues=499"))
	many := server.Vectors()[0]
	receives := func(v millrace.VectorStats) [2]int { return [2]int{v.ReceiveBytes, v.SRQEntries} }
	if one.Connections != 1 || many.Connections != 500 || one.ReceiveBytes == 0 || receives(one) != receives(many) {
		t.Errorf("with one channel %+v, and with 500 %+v", one, many)
	}
}
