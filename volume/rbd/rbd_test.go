package rbd_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/volume"
	"github.com/millrace-storage/millrace/volume/rbd"
	"github.com/millrace-storage/millrace/volume/volumetest"
)

var haveCluster = flag.Bool("cluster", false, "CEPH_CONF names a throw-away cluster from lab/lib/ceph-cluster")

const imageSize = 64 << 20

func run(t *testing.T, line string) []byte {
	t.Helper()
	words := strings.Fields(line)
	output, err := exec.Command(words[0], words[1:]...).Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		t.Fatalf("%s: %s", line, failed.Stderr)
	}
	testbed.Must(t, err)
	return output
}

// create makes an image that gateways can write at the same time.
func create(t *testing.T) string {
	if !*haveCluster {
		t.Skip("needs a cluster: run lab/interop ceph")
	}
	name := "rbd/" + strings.ReplaceAll(t.Name(), "/", "-")
	run(t, "rbd create --size 64M --image-feature layering "+name)
	t.Cleanup(func() { run(t, "rbd rm "+name) })
	return name
}

func open(t *testing.T, name string, options rbd.Options) *rbd.Image {
	t.Helper()
	image, err := rbd.Open(name, options)
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, image.Close()) })
	return image
}

func gateway(t *testing.T, scheme, name string) (*millrace.Server, *millrace.Device) {
	server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{{Name: "disk", Source: "rbd:" + name}}})
	return server, testbed.Open(t, server.URL(scheme, "disk"))
}

func refused(t *testing.T, name string, options rbd.Options, cause string) {
	t.Helper()
	if _, err := rbd.Open(name, options); err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("%s: got %v, want %q", name, err, cause)
	}
}

func TestConformance(t *testing.T) {
	volumetest.Run(t, func(t *testing.T) volume.Volume { return open(t, create(t), rbd.Options{}) }, volumetest.Options{})
}

func TestANamespace(t *testing.T) {
	create(t)
	run(t, "rbd namespace create rbd/tenant")
	run(t, "rbd create --size 1M rbd/tenant/image")
	if size := open(t, "rbd/tenant/image", rbd.Options{}).Size(); size != 1<<20 {
		t.Fatal(size)
	}
}

func TestBadNames(t *testing.T) {
	for _, name := range []string{"", "image", "pool/", "/image", "a/b/c/d", "pool/image@snapshot"} {
		refused(t, name, rbd.Options{}, "rbd:POOL/IMAGE")
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	name := create(t)
	refused(t, "rbd/missing", rbd.Options{}, "no such image")
	refused(t, "missing/image", rbd.Options{}, "no such pool")
	refused(t, name, rbd.Options{Config: t.TempDir() + "/ceph.conf"}, "cannot read")
	refused(t, name, rbd.Options{User: "nobody"}, "client.nobody")
	refused(t, name, rbd.Options{User: "reader"}, "may not open")
	open(t, name, rbd.Options{User: "reader", ReadOnly: true})

	run(t, "rbd config pool set rbd rbd_cache true")
	defer run(t, "rbd config pool remove rbd rbd_cache")
	refused(t, name, rbd.Options{}, "sets rbd_cache")
	run(t, "rbd config image set "+name+" rbd_cache false")
	open(t, name, rbd.Options{})
}

func TestCephHoldsWhatWasWritten(t *testing.T) {
	name := create(t)
	_, device := gateway(t, "nvme+rdma", name)
	model, ctx := make([]byte, imageSize), context.Background()
	copy(model[3<<20:], testbed.Bytes(1, 10<<20))
	_, err := device.WriteAt(model[3<<20:13<<20], 3<<20)
	testbed.Must(t, err)
	testbed.Must(t, device.Discard(ctx, 4<<20-512, 4<<20+1024)) // a whole object, and a block on each side
	clear(model[4<<20-512 : 8<<20+512])
	testbed.Must(t, device.WriteZeroes(ctx, 9<<20+512, 1536))
	clear(model[9<<20+512:][:1536])
	testbed.Must(t, open(t, name, rbd.Options{}).WriteZeroes(10<<20+512, 1<<20, false))
	clear(model[10<<20+512:][:1<<20])

	// There has been no flush.
	if !bytes.Equal(run(t, "rbd export --no-progress "+name+" -"), model) {
		t.Error("rbd export finds other bytes")
	}
	read := testbed.Bytes(2, imageSize)
	if _, err := device.ReadAt(read, 0); err != nil || !bytes.Equal(read, model) {
		t.Errorf("the gateway reads other bytes (%v)", err)
	}
}

func TestCompareAndWriteIsAtomicAcrossGateways(t *testing.T) {
	const each = 100
	name := create(t)
	var hosts sync.WaitGroup
	var device *millrace.Device
	for _, scheme := range []string{"nvme+tcp", "iscsi", "srp"} {
		_, own := gateway(t, scheme, name)
		device = own
		hosts.Go(func() {
			seen, next := make([]byte, 512), make([]byte, 512)
			for won := 0; won < each; {
				_, err := own.ReadAt(seen, 4<<20-512)
				if err == nil {
					binary.LittleEndian.PutUint64(next[500:], binary.LittleEndian.Uint64(seen[500:])+1)
					err = own.CompareAndWrite(context.Background(), seen, next, 4<<20-512)
				}
				if err == nil {
					won++
				} else if !errors.Is(err, millrace.ErrMiscompare) {
					t.Error(err)
					return
				}
			}
		})
	}
	hosts.Wait()
	block := make([]byte, 512)
	if _, err := device.ReadAt(block, 4<<20-512); err != nil || binary.LittleEndian.Uint64(block[500:]) != 3*each {
		t.Fatalf("the counter is %d (%v)", binary.LittleEndian.Uint64(block[500:]), err)
	}
}

func TestGatewaysAgreeOnIdentityAndSize(t *testing.T) {
	name := create(t)
	first, one := gateway(t, "nvme+rdma", name)
	_, other := gateway(t, "nvme+rdma", name)
	if a, b := one.Info(), other.Info(); a.ID != b.ID || a.Serial != b.Serial || a.Name != b.Name {
		t.Errorf("%+v and %+v", a, b)
	}
	testbed.Must(t, first.Resize("disk", 2*imageSize))
	testbed.Eventually(t, "the other gateway's host sees the size", func() bool { return other.Size() == 2*imageSize })
	run(t, "rbd resize --no-progress --size 192M "+name)
	testbed.Eventually(t, "both see rbd resize", func() bool { return one.Size()+other.Size() == 6*imageSize })

	run(t, "rbd create --size 64M "+name+"2")
	t.Cleanup(func() { run(t, "rbd rm "+name+"2") })
	if _, stranger := gateway(t, "nvme+rdma", name+"2"); stranger.Info().ID == one.Info().ID {
		t.Error("another image has the same identity")
	}
}

// Hosts store what derives from the identity, and gateways of different releases must find each other's locks.
func TestCephHoldsTheStoredNames(t *testing.T) {
	name := create(t)
	image := open(t, name, rbd.Options{})
	var info struct{ ID string }
	var pool struct {
		ID int `json:"pool_id"`
	}
	testbed.Must(t, errors.Join(json.Unmarshal(run(t, "rbd info --format json "+name), &info), json.Unmarshal(run(t, "ceph osd pool get rbd size --format json"), &pool)))
	if want := fmt.Sprintf("rbd:%s/%d/%s", bytes.TrimSpace(run(t, "ceph fsid")), pool.ID, info.ID); image.Identity() != want {
		t.Errorf("got %s, want %s", image.Identity(), want)
	}
	seat, _ := image.Seat()
	if locks := run(t, "rados -p rbd lock list rbd_header."+info.ID); !bytes.Contains(locks, fmt.Appendf(nil, `"millrace.seat.%d"`, seat)) {
		t.Errorf("seat %d has the locks %s", seat, locks)
	}
}

func TestAShrunkImageFailsItsIO(t *testing.T) {
	name := create(t)
	image := open(t, name, rbd.Options{})
	run(t, "rbd resize --no-progress --allow-shrink --size 1M "+name)
	testbed.Eventually(t, "a write over the new end fails", func() bool {
		_, err := image.WriteAt(make([]byte, 8192), 1<<20-4096)
		return err != nil
	})
}

func TestEveryGatewayHasASeatOfItsOwn(t *testing.T) {
	name := create(t)
	first, err := rbd.Open(name, rbd.Options{})
	testbed.Must(t, err)
	freed, seats := first.Seat()
	taken := map[int]bool{freed: true}
	for range seats - 1 {
		seat, _ := open(t, name, rbd.Options{User: "gateway"}).Seat()
		taken[seat] = true
	}
	if len(taken) != seats {
		t.Errorf("%d gateways have %d seats", seats, len(taken))
	}
	refused(t, name, rbd.Options{}, "gateways already")
	testbed.Must(t, first.Close())
	if seat, _ := open(t, name, rbd.Options{}).Seat(); seat != freed {
		t.Errorf("got seat %d, while %d was free", seat, freed)
	}
}

func TestABlocklistedGatewayIsCutOff(t *testing.T) {
	name := create(t)
	image, err := rbd.Open(name, rbd.Options{})
	testbed.Must(t, err)
	defer image.Close()
	var status struct{ Watchers []struct{ Address string } }
	testbed.Must(t, json.Unmarshal(run(t, "rbd status --format json "+name), &status))
	run(t, "ceph osd blocklist add "+status.Watchers[0].Address)
	testbed.Eventually(t, "writes fail", func() bool {
		_, err = image.WriteAt(make([]byte, 512), 0)
		return err != nil
	})
	if !errors.Is(err, volume.ErrCutOff) {
		t.Fatal(err)
	}
}
