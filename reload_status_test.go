package millrace_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestStatusKeepsTheCountsOfHostsThatLeft(t *testing.T) {
	t.Parallel()
	r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M"}}})
	device := r.open("mem", "")
	_, err := device.WriteAt(make([]byte, 8192), 0)
	testbed.Must(t, err)
	if host := r.Status().Volumes[0].Hosts[0]; host.Writes != 1 || host.WrittenBytes != 8192 || host.Protocol != "nvme+tcp" {
		t.Errorf("host: %+v", host)
	}
	testbed.Must(t, device.Close())
	testbed.Eventually(t, "the host has left", func() bool { return len(sessionsOf(r.Server, "mem")) == 0 })
	if v := r.Status().Volumes[0]; v.Writes != 1 || v.WrittenBytes != 8192 {
		t.Errorf("volume: %+v", v)
	}
}

func TestRefusedPeersCannotFloodTheLibrarysLog(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer // the handler serializes writes, and Close waits for the writers
	r := serveReloadable(t, millrace.Config{
		Allow: []string{"192.0.2.1"}, Volumes: []millrace.Volume{{Source: "mem:1M"}}, Logger: slog.New(slog.NewTextHandler(&log, nil)),
	})
	address := strings.Split(r.URL("nvme+tcp", "mem"), "/")[2]
	const tries = 300
	for range tries {
		conn, err := net.Dial("tcp", address)
		testbed.Must(t, err)
		_, _ = conn.Read(make([]byte, 1)) // until it is refused
		_ = conn.Close()
	}
	testbed.Must(t, r.Close(t.Context()))
	if lines := strings.Count(log.String(), "connection refused"); lines == 0 || lines > tries/3 {
		t.Errorf("%d lines for %d refusals", lines, tries)
	}
}

func TestSecretsNeverPrint(t *testing.T) {
	t.Parallel()
	v := millrace.Volume{Secrets: millrace.Secrets{CHAPUser: "user", CHAPSecret: "hunter2"}}
	var out bytes.Buffer
	fmt.Fprintf(&out, "%v %+v %#v %s %q", v, &v, v, v.Secrets, &v.Secrets)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "volume", v, "secrets", v.Secrets)
	slog.New(slog.NewTextHandler(&out, nil)).Info("", "volume", v, "secrets", v.Secrets)
	if strings.Contains(out.String(), "hunter2") || strings.Count(out.String(), "(hidden)") != 9 {
		t.Error(out.String())
	}
}
