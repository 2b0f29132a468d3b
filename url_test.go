package millrace

import (
	"strings"
	"testing"
)

func TestMistypedURLsNameTheirFault(t *testing.T) {
	for url, want := range map[string]string{
		"nvme://host/disk": "choose from nvme+rdma://", "nvme+rdma:/host/disk": "write it as in", "host/disk": "write it as in",
		"nvme+tcp://host:0/disk": "is not a port", "nvme+tcp://host:x/disk": "bad URL", "nvme+tcp://me:hunter2@host/disk": "no user",
		"nvme+tcp://host/disk?poll=1": "nr_poll_queues", "nvme+tcp://host/disk?nr_poll_queues=x": "is a number",
		"nvme+tcp://host/disk?fabric=roce": "auto, hardware or software", "nvme+tcp://host/disk?io_timeout=5": "such as 30s",
	} {
		if _, err := parseURL(url); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func FuzzParseURL(f *testing.F) {
	f.Add("nvme+rdma://[fe80::1%25eth0]:4420/disk/1?path=10.0.0.1,10.0.0.2:1&nr_poll_queues=-1")
	f.Add("iscsi://host/iqn.2027-01.example:disk/0")
	f.Fuzz(func(t *testing.T, text string) {
		l, err := parseURL(text)
		if err == nil && (l.port == 0 || strings.ContainsAny(l.display, "\x1b\n")) {
			t.Fatalf("%q gave %+v", text, l)
		}
	})
}

func TestAPasswordInAURLIsNotRepeated(t *testing.T) {
	// The first is libiscsi's form.
	for _, text := range []string{"iscsi://user%hunter2@host/disk", "iscsi://user:hunter/2@host/disk", "iscsi://user:hunter2@host/disk"} {
		if _, err := parseURL(text); err == nil || !strings.Contains(err.Error(), "takes no user") || strings.Contains(err.Error(), "hu") {
			t.Errorf("%s: %v", text, err)
		}
	}
}
