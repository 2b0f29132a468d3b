package millrace_test

import (
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestAddressAndNameRules(t *testing.T) {
	const known = "nqn.2027-01.example:known"
	onEveryScheme(t, func(t *testing.T, scheme string) {
		server := testbed.Serve(t, millrace.Config{Allow: []string{"127.0.0.2"}, Volumes: []millrace.Volume{
			{Name: "open", Source: "null:1M"},
			{Name: "wider", Source: "null:1M", Allow: []string{"127.0.0.0/30"}},
			{Name: "named", Source: "null:1M", Allow: []string{"127.0.0.2", known}},
		}})
		type attempt struct {
			volume, query string
			admitted      bool
		}
		attempts := []attempt{
			{"open", "source=127.0.0.2", true}, {"open", "source=127.0.0.3", false}, {"wider", "source=127.0.0.3", true},
			{"wider", "source=127.0.0.4", false}, {"named", "source=127.0.0.2", false}, {"missing", "source=127.0.0.2", false},
		}
		if strings.HasPrefix(scheme, "nvme") {
			attempts = append(attempts, attempt{"named", "source=127.0.0.2&hostnqn=" + known, true}, attempt{"named", "source=127.0.0.3&hostnqn=" + known, false},
				attempt{"nqn.2027-01.local.millrace:test:named", "source=127.0.0.2", false})
		}
		for _, a := range attempts {
			device, err := millrace.Open(t.Context(), strings.TrimSuffix(server.URL(scheme, "open"), "open")+a.volume+"?"+a.query)
			if (err == nil) != a.admitted {
				t.Errorf("%+v: %v", a, err)
			}
			if err == nil {
				_ = device.Close()
			}
		}
	})
}

func TestIPv6AndDiscovery(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		server := testbed.Serve(t, millrace.Config{Listen: []string{"::1"}, Volumes: []millrace.Volume{
			{Source: "mem:1M"}, {Name: "hidden", Source: "null:1M", Allow: []string{"192.0.2.1"}},
		}})
		url := server.URL(scheme, "mem")
		mustHold(t, testbed.Open(t, url), make([]byte, 512), 0)
		offers, err := millrace.List(t.Context(), strings.TrimSuffix(url, "mem"))
		if err != nil && strings.Contains(err.Error(), "has no discovery") && (scheme == "rnbd" || scheme == "srp") {
			return
		}
		if err != nil || len(offers) != 1 || offers[0].Name != "mem" {
			t.Fatalf("%+v, %v", offers, err)
		}
	})
}
