package nfsserver_test

import (
	"slices"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/nfs"
)

// The first connection stays open, as one does whose host has vanished, with a write queued behind a sync.
func TestAQueuedWriteNeverLandsAfterItsRetry(t *testing.T) {
	s := newSite(t, "", millrace.Volume{NoRootSquash: true})
	s.put("file", "", 0o644)
	for range 20 {
		old, fresh := s.connect(), s.connect()
		file := old.lookup("file")
		queue := func(stable int, data string) []byte {
			call := old.encode(nfs.Program, nfs.Write, file, uint64(0), len(data), stable, data)
			_, err := old.Write(slices.Concat(record(call), record(old.encode(nfs.Program, nfs.Null))))
			must(t, err)
			return call
		}
		replies := 0
		awaitNull := func() {
			for ; ; replies++ {
				r, err := old.receive()
				if must(t, err); len(r.Rest) == 0 {
					return
				}
			}
		}
		queue(nfs.FileSync, "one")
		awaitNull()
		call := queue(nfs.Unstable, "two")
		awaitNull()

		_, err := fresh.exchange(call)
		must(t, err)
		fresh.write(nil, file, 0, "new")
		for ; replies < 2 && err == nil; replies++ { // or until the server hangs up
			_, err = old.receive()
		}
		fresh.expectContent(file, "new")
	}
}
