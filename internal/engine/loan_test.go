package engine_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// lendBehindAFullQueue sends data as a loan that must wait, and then calls returned.
func lendBehindAFullQueue(t *testing.T, data []byte, done engine.Completer, returned func()) (server *peer, messages *[]string) {
	if *card != "" {
		t.Log("nothing is lent to a card, so this runs in software")
		defer func(address string) { *card = address }(*card)
		*card = ""
	}
	const depth = 4
	client, server := newRig(t, engine.Config{Vectors: 1}).dial(depth)
	messages = new([]string)
	server.conn.Vector.Call(func() { server.onMessage = func(_ *peer, m []byte) { *messages = append(*messages, string(m)) } })
	client.conn.Vector.Call(func() {
		for range depth {
			client.conn.Send([]byte("-"), rdma.Local{}, nil)
		}
		client.conn.Send(nil, rdma.Local{Bytes: data, Lent: true}, done)
		returned()
	})
	return server, messages
}

func TestALoanThatWaitsIsCopied(t *testing.T) {
	data := []byte("lent")
	server, messages := lendBehindAFullQueue(t, data, nil, func() { clear(data) })
	if server.await(t, 5); strings.Join(*messages, "") != "----lent" {
		t.Errorf("got %q", *messages)
	}
}

func TestALoanFromAFileThatHasShrunkEndsItsConnection(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "empty"))
	testbed.Must(t, err)
	data, err := unix.Mmap(int(file.Fd()), 0, 16, unix.PROT_READ, unix.MAP_SHARED)
	testbed.Must(t, errors.Join(err, file.Close()))
	outcome := make(chan error, 1)
	server, messages := lendBehindAFullQueue(t, data, engine.CompleterFunc(func(err error) { outcome <- err }), func() {})
	if err := <-outcome; !errors.Is(err, unix.EFAULT) {
		t.Errorf("got %v", err)
	}
	if <-server.conn.Gone(); strings.Trim(strings.Join(*messages, ""), "-") != "" {
		t.Errorf("the peer got %q", *messages)
	}
	testbed.Must(t, unix.Munmap(data))
}
