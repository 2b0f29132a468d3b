package millrace_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestAnyRangeRoundTripsOnEveryBackEnd(t *testing.T) {
	const size = 6 << 20
	onEveryScheme(t, func(t *testing.T, scheme string) {
		for name, v := range map[string]millrace.Volume{
			"memory": {Source: "mem:6M"}, "4Kn": {Source: "mem:6M", BlockSize: 4096}, "own type": {Backend: newSpyVolume(size)},
			"file": {Source: testbed.SparseFile(t, "", size)}, "tmpfs": {Source: testbed.SparseFile(t, "/dev/shm", size)},
			"direct": {Source: testbed.SparseFile(t, "", size), Direct: true},
		} {
			t.Run(name, func(t *testing.T) {
				_, url := serveDisk(t, scheme, v)
				device := testbed.Open(t, url+"?nr_poll_queues=1")
				if info := device.Info(); info.Size != size || info.BlockSize != max(v.BlockSize, 512) || info.ReadOnly {
					t.Fatalf("%+v", info)
				}
				model, random := make([]byte, size), rand.New(rand.NewPCG(1, 2))
				for i, length := range []int{1, 511, 512, 4096, 8192, 8704, 34 * 512, 70_001, 1 << 20, 3<<20 + 5} {
					through := []*millrace.Device{device, device.HighPriority()}[i%2]
					for _, offset := range []int64{random.Int64N(size - int64(length)), size - int64(length)} {
						data := testbed.Bytes(random.Uint64(), length)
						copy(model[offset:], data)
						mustWrite(t, through, data, offset)
						mustHold(t, through, data, offset)
					}
				}
				testbed.Must(t, device.WriteZeroes(t.Context(), 4<<20, 1<<20+4096))
				clear(model[4<<20:][:1<<20+4096])
				testbed.Must(t, device.Flush(t.Context()))
				mustHold(t, device, model, 0)
				if stored, err := os.ReadFile(v.Source); err == nil && !bytes.Equal(stored, model) {
					t.Fatal("the file does not hold the volume's raw bytes")
				}
			})
		}
	})
}

func TestBadRangesAreRefusedAndWriteNothing(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		device, data := testbed.Open(t, url), testbed.Bytes(1, 1024)
		_, err := device.WriteAt(data, 1<<20-512)
		mustFailWith(t, err, millrace.ErrOutOfRange)
		mustFailWith(t, device.Discard(t.Context(), 1, 512), millrace.ErrInvalid)
		mustFailWith(t, device.WriteZeroes(t.Context(), 512, 1<<20), millrace.ErrOutOfRange)
		if n, err := device.ReadAt(data, 1<<20-100); n != 100 || !errors.Is(err, io.EOF) {
			t.Fatalf("read %d: %v", n, err)
		}
		mustHold(t, device, make([]byte, 1<<20), 0)
	})
}

func TestDiscardAndReadOnly(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		path, data := testbed.SparseFile(t, "", 1<<20), testbed.Bytes(1, 1<<20)
		server, url := serveDisk(t, scheme, millrace.Volume{Source: path})
		device := testbed.Open(t, url)
		mustWrite(t, device, data, 0)
		testbed.Must(t, device.Discard(t.Context(), 4096, 512<<10))
		clear(data[4096:][:512<<10])
		mustHold(t, device, data, 0)
		testbed.Must(t, errors.Join(device.Close(), server.Remove(t.Context(), "disk")))

		testbed.Must(t, server.Add(t.Context(), millrace.Volume{Name: "disk", Source: path, ReadOnly: true}))
		device = testbed.Open(t, url)
		_, err := device.WriteAt(data[:512], 4096)
		mustFailWith(t, err, millrace.ErrReadOnly)
		mustHold(t, device, data, 0)
	})
}

func TestFlushAndFUAWaitForTheSyncAndAFailedSyncIsFinal(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		server, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		device, data := testbed.Open(t, url), testbed.Bytes(1, 4096)
		mustWrite(t, device, data, 0)
		if testbed.Must(t, device.Flush(t.Context())); !spy.survivesPowerCut(data) {
			t.Fatal("a flushed write is not durable")
		}
		queue, err := device.Queue(0)
		testbed.Must(t, err)
		writeDurably := func(data []byte) error {
			r := &millrace.Request{Op: millrace.Write, FUA: true, Data: data}
			queue.Submit(r)
			_, err := queue.Wait(t.Context(), make([]*millrace.Request, 1))
			return errors.Join(err, r.Err)
		}
		data = testbed.Bytes(2, 4096)
		if testbed.Must(t, writeDurably(data)); !spy.survivesPowerCut(data) {
			t.Fatal("a FUA write is not durable")
		}

		spy.intercept(func(string) error { return errors.New("the disk is on fire") })
		failed := device.Flush(t.Context())
		spy.intercept(nil)
		if failed == nil || device.Flush(t.Context()) == nil || writeDurably(data) == nil || server.Remove(t.Context(), "disk") == nil {
			t.Fatal("a failed sync was followed by a success")
		}
	})
}

func TestOfRacingCompareAndWritesExactlyOneWins(t *testing.T) {
	const hosts, each = 4, 25
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		device := testbed.Open(t, url)
		// Too large for a capsule, where the protocol allows that.
		size := min(device.Info().MaxCompareAndWrite, 16<<10)
		counter := func(n uint64) []byte { return bytes.Repeat(binary.LittleEndian.AppendUint64(nil, n), max(size, 512)/8) }
		if size == 0 {
			mustFailWith(t, device.CompareAndWrite(t.Context(), counter(0), counter(1), 0), errors.ErrUnsupported)
			return
		}
		mustFailWith(t, device.CompareAndWrite(t.Context(), counter(7), counter(8), 0), millrace.ErrMiscompare)
		mustHold(t, device, counter(0), 0)
		var group sync.WaitGroup
		for range hosts {
			host := testbed.Open(t, url)
			group.Go(func() {
				for n, wins := uint64(0), 0; wins < each && n < hosts*each; n++ {
					if err := host.CompareAndWrite(context.Background(), counter(n), counter(n+1), 0); err == nil {
						wins++
					} else if !errors.Is(err, millrace.ErrMiscompare) {
						t.Error(err)
					}
				}
			})
		}
		group.Wait()
		mustHold(t, device, counter(hosts*each), 0)
	})
}

// Reads of memory are sent without a copy, while another vector writes the same block.
func TestAReadNeverSeesHalfAWrite(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:1M"})
		reader, writer := testbed.Open(t, asSecondHost(url)), testbed.Open(t, url)
		const size = 64 << 10
		written := inBackground(func() (err error) {
			for i := 0; i < 300 && err == nil; i++ {
				_, err = writer.WriteAt(bytes.Repeat([]byte{byte(i)}, size), 0)
			}
			return err
		})
		for data := make([]byte, size); len(written) == 0; {
			_, err := reader.ReadAt(data, 0)
			if testbed.Must(t, err); bytes.Count(data, data[:1]) != size {
				t.Fatal("a read is torn")
			}
		}
		testbed.Must(t, <-written)
	})
}

func TestManyGoroutinesShareADevice(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		_, url := serveDisk(t, scheme, millrace.Volume{Source: "mem:4M"})
		device, want := testbed.Open(t, url+"?nr_io_queues=2&nr_poll_queues=1"), testbed.Bytes(1, 64*5000)
		var group sync.WaitGroup
		for i := range 64 { // neighbours share blocks
			through := []*millrace.Device{device, device, device, device.HighPriority()}[i%4]
			group.Go(func() {
				if _, err := through.WriteAt(want[i*5000:][:5000], int64(i*5000)); err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		mustHold(t, device, want, 0)
	})
}

func TestACancelledCallLeavesTheSliceAloneAndItsWriteComesFirst(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		_, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		device := testbed.Open(t, url)
		mustWrite(t, device, testbed.Bytes(1, 4096), 0)
		for call, method := range map[string]func(context.Context, []byte, int64) (int, error){"read": device.ReadAtContext, "write": device.WriteAtContext} {
			reached, resume := spy.stallFirst(t, call)
			ctx, cancel := context.WithCancel(t.Context())
			go func() { <-reached; cancel() }()
			slice := make([]byte, 4096)
			_, err := method(ctx, slice, 0)
			mustFailWith(t, err, context.Canceled)
			later := writeInBackground(device, testbed.Bytes(2, 4096), 0)
			resume()
			testbed.Must(t, <-later)
			if mustHold(t, device, testbed.Bytes(2, 4096), 0); !bytes.Equal(slice, make([]byte, 4096)) {
				t.Fatal("the slice was written after the call returned")
			}
		}
	})
}

func TestAPartialWriteEndsWithItsContextBehindAStalledOne(t *testing.T) {
	spy := newSpyVolume(1 << 20)
	_, url := serveDisk(t, "nvme+tcp", millrace.Volume{Backend: spy})
	device := testbed.Open(t, url)
	reached, resume := spy.stallFirst(t, "write")
	stalled := writeInBackground(device, []byte("first"), 1)
	<-reached
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	behind := inBackground(func() error {
		_, err := device.WriteAtContext(ctx, []byte("second"), 8193)
		return err
	})
	testbed.Eventually(t, "the cancelled write returns", func() bool { return len(behind) > 0 })
	mustFailWith(t, <-behind, context.Canceled)
	resume()
	testbed.Must(t, <-stalled)
}

func TestCloseFailsWhatIsInFlight(t *testing.T) {
	onEveryScheme(t, func(t *testing.T, scheme string) {
		spy := newSpyVolume(1 << 20)
		_, url := serveDisk(t, scheme, millrace.Volume{Backend: spy})
		device := testbed.Open(t, url)
		reached, resume := spy.stallFirst(t, "write")
		pending := writeInBackground(device, make([]byte, 512), 0)
		<-reached
		closed := inBackground(device.Close)
		mustFailWith(t, <-pending, millrace.ErrClosed)
		resume()
		testbed.Must(t, <-closed)
		mustFailWith(t, device.Flush(t.Context()), millrace.ErrClosed)
	})
}
