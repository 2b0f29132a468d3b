package nfsserver

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
)

func (r *request) commit() error {
	file, err := r.open(false)
	if errors.Is(err, unix.EACCES) { // the caller may be allowed only to write
		file, err = r.open(true)
	}
	if err != nil {
		return err
	}
	defer file.Release()
	var change nfs.Change
	verifier, err := file.Commit(&change.After)
	if err == nil {
		change.Encode(&r.Results)
		r.Results.Uint64(verifier)
	}
	return err
}

// decodeWrite leaves Args at the data.
func (r *request) decodeWrite() {
	args := &r.Args
	offset, count, stable := args.Uint64(), args.Uint32(), args.Enum(nfs.FileSync)
	data := args.Opaque(rpcserver.MaxPayload)
	if uint32(len(data)) < count {
		args.Fail()
	} else {
		args.Rest = data[:count]
	}
	r.write = folder.Write{Caller: &r.caller, Offset: offset, Data: args.Rest, Stable: stable != nfs.Unstable}
}

func (r *request) startWrite() {
	r.conn.server.queued.supersede(r)
	if r.session.InMemory {
		if r.conn.patch.add(r) {
			return
		}
		if file, err := r.open(true); err == nil {
			change, verifier := file.Write([]*folder.Write{&r.write}, &r.conn.closed)
			if file.Release(); !errors.Is(r.write.Err, folder.ErrWouldBlock) {
				r.concludeWrite(&change, verifier)
				r.reply()
				return
			}
		}
	}
	r.Keep()
	r.write.Data, r.caller.NoWait = r.Args.Rest, false
	r.conn.server.queued.add(r)
	r.conn.enqueue(r)
}

func (r *request) concludeWrite(change *nfs.Change, verifier uint64) {
	change.Encode(&r.Results)
	if r.conclude(r.write.Err); r.write.Err != nil {
		return
	}
	committed := uint32(nfs.Unstable)
	// A sync adds nothing in memory, and saying so spares the host a copy of the data and a COMMIT.
	if r.moved = len(r.write.Data); r.write.Stable || r.session.InMemory {
		committed = nfs.FileSync
	}
	r.Results.Uint32(uint32(r.moved), committed)
	r.Results.Uint64(verifier)
}

// batch is one user's writes to one file on one connection. Those that arrive together, or while a worker has the
// ones before, share a hand-over and a sync.
type batch struct {
	conn             *connection
	handle           folder.Handle
	user             uint32
	waiting, running []*request
	writes           []*folder.Write
}

func (c *connection) enqueue(r *request) {
	for _, b := range c.batches {
		if b.handle == r.handle && b.user == r.caller.User {
			b.waiting = append(b.waiting, r)
			return
		}
	}
	if len(c.spare) == 0 {
		c.spare = append(c.spare, &batch{conn: c})
	}
	b := c.spare[len(c.spare)-1]
	b.handle, b.user, b.waiting = r.handle, r.caller.User, append(b.waiting, r)
	c.spare, c.batches = c.spare[:len(c.spare)-1], append(c.batches, b)
	c.endpoint.Vector.Defer((*batchTurn)(b))
}

// batchTurn answers the writes that have run, and hands over the next.
type batchTurn batch

func (t *batchTurn) Run() {
	b, c := (*batch)(t), t.conn
	done := b.running
	b.running, b.waiting = b.waiting, nil
	if len(b.running) == 0 {
		i := slices.Index(c.batches, b)
		c.batches, c.spare = slices.Delete(c.batches, i, i+1), append(c.spare, b)
	} else if !b.running[0].session.workers.Submit(c.endpoint.Vector.Loop, b) {
		b.fail(unix.ECANCELED)
		c.endpoint.Vector.Defer(t)
	}
	c.server.queued.remove(done)
	for _, r := range done {
		r.reply()
	}
	b.waiting = done[:0]
}

// Run writes, on a worker.
func (b *batch) Run() {
	defer b.conn.endpoint.Vector.Post((*batchTurn)(b))
	file, err := b.running[0].open(true)
	if err != nil {
		b.fail(err)
		return
	}
	defer file.Release()
	b.writes = b.writes[:0]
	for _, r := range b.running {
		b.writes = append(b.writes, &r.write)
	}
	change, verifier := file.Write(b.writes, &b.conn.closed)
	for _, r := range b.running {
		r.concludeWrite(&change, verifier)
	}
}

func (b *batch) fail(err error) {
	for _, r := range b.running {
		r.conclude(err)
	}
}
