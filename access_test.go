package millrace_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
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
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		shown, hidden := fileVolume(t, scheme, "shown", ""), fileVolume(t, scheme, "hidden", "")
		shown.Allow, hidden.Allow = []string{"0:0:0:0:0:0:0:0001"}, []string{"::10"} // compared as text, only the second would match
		server := testbed.Serve(t, millrace.Config{Listen: []string{"::1"}, Volumes: []millrace.Volume{shown, hidden}})
		mustHold(t, testbed.Open(t, fileURL(server, scheme, "shown")), make([]byte, 512), 0)
		offers, err := millrace.List(t.Context(), strings.TrimSuffix(server.URL(scheme, "shown"), "shown"))
		if err != nil && strings.Contains(err.Error(), "has no discovery") && (scheme == "rnbd" || scheme == "srp") {
			return
		}
		if err != nil || len(offers) != 1 || offers[0].Name != "shown" {
			t.Fatalf("%+v, %v", offers, err)
		}
	})
}

func TestAHostThatLosesItsAccessIsGoneWhenReloadReturns(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		r := serveReloadable(t, millrace.Config{Allow: []string{"127.0.0.2", "127.0.0.3"}, Volumes: []millrace.Volume{fileVolume(t, scheme, "disk", "")}})
		url := fileURL(r.Server, scheme, "disk") + "?reconnect_timeout=100ms&source="
		if scheme == "rnbd" {
			url = strings.Replace(url, "?", "?access_mode=migration&", 1)
		}
		kept := testbed.Open(t, url+"127.0.0.2")
		before := sessionsOf(r.Server, "disk")
		revoked := testbed.Open(t, url+"127.0.0.3")
		r.config.Allow = r.config.Allow[:1]
		r.reload("disk access changed")
		if now := sessionsOf(r.Server, "disk"); len(now) != 1 || !slices.Contains(before, now[0]) {
			t.Fatalf("the sessions were %v before the second host came, and are %v", before, now)
		}
		if _, err := revoked.WriteAt(testbed.Bytes(1, 512), 0); err == nil {
			t.Error("the revoked host could write")
		}
		mustHold(t, kept, make([]byte, 512), 0)
	})
}

func TestANewCHAPSecretDisconnectsNobody(t *testing.T) {
	const first, second = "the-first-secret", "the-second-secret"
	for _, scheme := range []string{"iscsi", "iser"} {
		r := serveReloadable(t, millrace.Config{Volumes: []millrace.Volume{{Source: "mem:1M", Secrets: millrace.Secrets{CHAPUser: "host", CHAPSecret: first}}}})
		with := func(secret string) string {
			path := filepath.Join(t.TempDir(), "secrets")
			testbed.Must(t, os.WriteFile(path, []byte("MILLRACE_CHAP_USER=host\nMILLRACE_CHAP_SECRET="+secret), 0o600))
			return r.URL(scheme, "mem") + "?secrets_file=" + path
		}
		device := testbed.Open(t, with(first))
		r.config.Volumes[0].Secrets.CHAPSecret = second
		r.reload("mem access changed")
		mustHold(t, device, make([]byte, 512), 0) // it could not log in again
		_, err := millrace.Open(t.Context(), with(first))
		mustFailWith(t, err, millrace.ErrDenied)
		testbed.Open(t, with(second))
	}
}

func TestOnlyItsOwnHostsAreToldToWaitForAMissingVolume(t *testing.T) {
	server := testbed.Serve(t, millrace.Config{Patient: true, Allow: []string{"127.0.0.2"}, Volumes: []millrace.Volume{
		{Name: "there", Source: "null:1M"},
		{Name: "late", Source: filepath.Join(t.TempDir(), "late.img"), Allow: []string{"127.0.0.3"}},
	}})
	for _, c := range []struct{ scheme, name, retry string }{
		{"nvme+tcp", "nqn.2027-01.local.millrace:test:late", "controller busy"},
		{"iscsi", "iqn.2027-01.local.millrace:test:late", "not available yet"},
	} {
		url := strings.TrimSuffix(server.URL(c.scheme, "there"), "there") + c.name
		if _, err := millrace.Open(t.Context(), url+"?source=127.0.0.3"); err == nil || !strings.Contains(err.Error(), c.retry) {
			t.Errorf("%s, the volume's host: %v", c.scheme, err)
		}
		if _, err := millrace.Open(t.Context(), url+"?source=127.0.0.2"); !errors.Is(err, millrace.ErrNotFound) {
			t.Errorf("%s, another host: %v", c.scheme, err)
		}
	}
}

func TestNameRulesLeaveNoEndpointThatNoHostCouldUse(t *testing.T) {
	server := testbed.Serve(t, millrace.Config{
		Allow: []string{"nqn.2027-01.example:host", "iqn.2027-01.example:host"}, Volumes: []millrace.Volume{{Source: "null:1M"}, {Source: t.TempDir()}},
	})
	var schemes []string
	for _, e := range server.Endpoints() {
		schemes = append(schemes, e.Scheme)
	}
	if want := []string{"nvme+rdma", "nvme+tcp", "iser", "iscsi"}; !slices.Equal(schemes, want) {
		t.Errorf("got %v, want %v", schemes, want)
	}
}
