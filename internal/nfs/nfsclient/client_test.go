package nfsclient

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
)

// answering returns a caller that gets the same results for every call.
func answering(results []byte) caller {
	return func(c *command) error {
		c.rpc = new(rpcclient.Call)
		return rpcclient.Decode(&oncrpc.Reader{Rest: results}, c.decodeResults)
	}
}

func FuzzResults(f *testing.F) {
	for _, name := range []string{"file", "../out", ""} {
		var w oncrpc.Writer
		w.Uint32(0, 0, 0, 0, 1, 0, 5)
		w.String(name)
		w.Uint64(9)
		(&nfs.Attributes{Type: nfs.Regular}).EncodeOptional(&w)
		w.Uint32(0, 0, 1)
		f.Add([]byte(w))
	}
	f.Fuzz(func(t *testing.T, results []byte) {
		call := answering(results)
		entries, _ := call.list(nil, new(listing))
		for _, e := range entries {
			if _ = e.Mode(); e.name == "" || e.name == ".." || strings.Contains(e.name, "/") || e.Size() < 0 {
				t.Errorf("an entry %q of %d bytes", e.name, e.Size())
			}
		}
		if n, _, err := call.write(nil, make([]byte, 8), 0); err == nil && (n < 1 || n > 8) {
			t.Errorf("%d of 8 bytes written", n)
		}
		if n, end, err := call.read(nil, make([]byte, 8), 0); err == nil && (n != 0 || !end) {
			t.Errorf("%d bytes read, although none were placed", n)
		}
		_, _ = call.exports()
		_, _ = call.maxTransfer(nil)
		_, _ = call.walk(node{Type: nfs.Directory}, "a/b", true)
	})
}

func TestAFailedCommitIsNotForgotten(t *testing.T) {
	var j journal
	j.record(0, []byte("data"), false, 1, func(int64) {})
	if j.settle(1, 1, false) || j.settle(1, 1, true) {
		t.Error("a COMMIT succeeded after one had failed, with nothing sent again")
	}
	if err := j.recover(answering([]byte{0, 0, 0, 28}), nil); err != nil {
		t.Fatal(err)
	}
	if _, _, lost := j.state(); !errors.Is(lost, initiator.ErrNoSpace) {
		t.Errorf("a refused replay gives %v", lost)
	}
}

func TestTheJournalKeepsItsDataWhilePagesAreReused(t *testing.T) {
	var j journal
	for i := range 200 {
		j.record(int64(i), bytes.Repeat([]byte{byte(i)}, 100_000), false, 1, func(int64) {})
		if i%30 == 29 {
			j.settle(uint64(i-15), 1, true)
		}
		for k := range j.entries.Len() {
			if e := j.entries.At(k); e.data[0] != byte(e.offset) || e.data[len(e.data)-1] != byte(e.offset) {
				t.Fatalf("write %d was overwritten by write %d", e.offset, i)
			}
		}
	}
}
