package metrics

import (
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestSessionsAddUpAndNamesStayLabels(t *testing.T) {
	host := millrace.HostStatus{
		Name: "a\"} 1\nforged\xff", Address: netip.IPv6Loopback(), Protocol: "iscsi", Connections: 1, Reads: 3,
	}
	server, err := Serve("127.0.0.1:0", func() millrace.Status {
		return millrace.Status{
			Volumes: []millrace.VolumeStatus{{Name: "db", Reads: 9, Hosts: []millrace.HostStatus{host, host}}},
			Vectors: []millrace.VectorStats{{}, {Completions: 5}},
		}
	})
	testbed.Must(t, err)
	defer server.Close()
	response, err := http.Get("http://" + server.Addr + "/metrics")
	testbed.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	testbed.Must(t, err)
	for _, want := range []string{
		`millrace_volume_reads_total{volume="db"} 9`, `millrace_vector_completions_total{vector="1"} 5`,
		`millrace_host_reads_total{address="::1",host="a\"} 1\nforged` + "\uFFFD" + `",protocol="iscsi",volume="db"} 6`,
	} {
		if !strings.Contains(string(body), "\n"+want+"\n") {
			t.Errorf("no %s in:\n%s", want, body)
		}
	}
}
