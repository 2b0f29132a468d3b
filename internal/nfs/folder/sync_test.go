package folder_test

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func share(t *testing.T, name string) millrace.Volume {
	dir := t.TempDir()
	var system unix.Statfs_t
	if testbed.Must(t, unix.Statfs(dir, &system)); system.Type == unix.TMPFS_MAGIC {
		t.Skip("a folder in memory is never synced: set TMPDIR to a folder on a disk")
	}
	testbed.Must(t, os.WriteFile(filepath.Join(dir, "file"), make([]byte, 512), 0o600))
	return millrace.Volume{Name: name, Source: dir, NoRootSquash: true}
}

func TestARequestForDurabilityWaitsForItsSyncAndHoldsUpNoOther(t *testing.T) {
	for _, scheme := range []string{"nfs", "nfs+rdma"} {
		for name, request := range map[string]millrace.Request{"COMMIT": {Op: millrace.Flush}, "FILE_SYNC": {Op: millrace.Write, FUA: true, Data: []byte("data")}} {
			t.Run(scheme+"/"+name, func(t *testing.T) {
				var stalled atomic.Bool
				released := make(chan struct{})
				release := sync.OnceFunc(func() { close(released) })
				defer release()
				folder.InterceptSyncs(t, func() error {
					if stalled.Swap(true) {
						return nil
					}
					<-released
					return unix.ENOSPC
				})
				server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{share(t, "slow"), share(t, "other")}, Engine: millrace.Engine{Vectors: 1}})
				queue, err := testbed.Open(t, server.URL(scheme, "slow")+"/file").Queue(0)
				testbed.Must(t, err)
				done := make([]*millrace.Request, 1)
				queue.Submit(&request)
				testbed.Eventually(t, "the sync has begun", func() bool { return queue.Poll(done) > 0 || stalled.Load() })

				other := testbed.Open(t, server.URL(scheme, "other")+"/file")
				_, err = other.WriteAt([]byte("data"), 0)
				testbed.Must(t, errors.Join(err, other.Flush(t.Context()), server.Add(t.Context(), share(t, "added"))))
				time.Sleep(20 * time.Millisecond) // room for an early answer
				if queue.Poll(done); queue.Outstanding() != 1 || len(server.Status().Volumes) != 3 {
					t.Fatalf("it was answered before its sync, with %v", request.Err)
				}
				release()
				if _, err := queue.Wait(t.Context(), done); err != nil || !errors.Is(request.Err, millrace.ErrNoSpace) {
					t.Errorf("a failed sync gave %v, %v", request.Err, err)
				}
			})
		}
	}
}

func TestShutdownWaitsForAnNFSWriteThatHasStarted(t *testing.T) {
	for _, scheme := range []string{"nfs", "nfs+rdma"} {
		t.Run(scheme, func(t *testing.T) {
			var stalled atomic.Bool
			released := make(chan struct{})
			release := sync.OnceFunc(func() { close(released) })
			defer release()
			folder.InterceptSyncs(t, func() error {
				if !stalled.Swap(true) {
					<-released
				}
				return nil
			})
			server := testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{share(t, "share")}})
			relay := testbed.NewRelay(t, server.URL(scheme, "share"))
			queue, err := testbed.Open(t, relay.URL+"/file").Queue(0)
			testbed.Must(t, err)
			queue.Submit(&millrace.Request{Op: millrace.Write, FUA: true, Data: []byte("data")})
			testbed.Eventually(t, "the write has begun", func() bool { return queue.Poll(make([]*millrace.Request, 1)) == 0 && stalled.Load() })
			relay.Refuse(true) // the port may soon be another's
			closed := make(chan error, 1)
			go func() { closed <- server.Close(t.Context()) }()
			select {
			case err := <-closed:
				t.Fatalf("it returned first, with %v", err)
			case <-time.After(100 * time.Millisecond):
			}
			release()
			testbed.Must(t, <-closed)
		})
	}
}
