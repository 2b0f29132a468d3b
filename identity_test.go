package millrace_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
)

func TestIdentifiersNeedNoConfigurationAndAreNeverZero(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		config := millrace.Config{
			Volumes: []millrace.Volume{fileVolume(t, scheme, "a", ""), fileVolume(t, scheme, "b", "")}, StateDir: t.TempDir(), Ports: testbed.FreePorts(),
		}
		identify := func() (identities [2][3]string) {
			server, err := millrace.Serve(t.Context(), config) // testbed.Serve would give it a name
			testbed.Must(t, err)
			defer func() { testbed.Must(t, server.Close(t.Context())) }()
			for i, name := range []string{"a", "b"} {
				device := testbed.Open(t, fileURL(server, scheme, name))
				info := device.Info()
				testbed.Must(t, device.Close())
				hasSerial := scheme != "rnbd" && !isNFS(scheme)
				if strings.Trim(info.ID, "0-") == "" || hasSerial && strings.Trim(info.Serial, "0") == "" {
					t.Errorf("%+v", info)
				}
				identities[i] = [3]string{info.Name, info.ID, info.Serial}
			}
			return identities
		}
		before := identify()
		slices.Reverse(config.Volumes)
		if after := identify(); after != before || after[0][1] == after[1][1] {
			t.Errorf("from %q to %q", before, after)
		}
	})
}

// sharedVolume stands in for an image that several gateways serve.
type sharedVolume struct {
	*spyVolume
	volume.Shared
}

func (sharedVolume) Identity() string {
	return "rbd:0b5e2a52-7c1d-4e7b-9f0a-3d6c8e1f4a27/2/10a4b6c8d0e2"
}
func (sharedVolume) Seat() (int, int) { return 0, 32 }
func (sharedVolume) OnGrowth(func())  {}

// Hosts store these, and gateways of different releases must agree on them.
func TestStoredIdentifiersNeverChange(t *testing.T) {
	const own, shared = "1301062d-3964-5c22-b363-c5c275a65b25", "53106fb2-f4fe-5daa-85d9-e27c71594aa1"
	nvme := [2]string{own + " f4458547010c570a94fd", shared + " f4458547010c570a94fd"}
	scsi := [2]string{"6024d52d39645c22b363c5c275a65b25 1301062d39645c22b363c5c275a65b25", "6024d522f4fe5daa85d9e27c71594aa1 53106fb2f4fe5daa85d9e27c71594aa1"}
	want := map[string][2]string{
		"nvme+rdma": nvme, "nvme+tcp": nvme, "srp": scsi, "iser": scsi, "iscsi": scsi, "rnbd": {"1301062d39645c22 ", "53106fb2f4fe5daa "},
	}
	onEveryScheme(t, func(t *testing.T, scheme string) {
		for i, backend := range []volume.Volume{newSpyVolume(1 << 20), sharedVolume{spyVolume: newSpyVolume(1 << 20)}} {
			_, url := serveDisk(t, scheme, millrace.Volume{Backend: backend})
			if info := testbed.Open(t, url).Info(); info.ID+" "+info.Serial != want[scheme][i] {
				t.Errorf("%T: got %s %s, want %s", backend, info.ID, info.Serial, want[scheme][i])
			}
		}
	})
}
