package nfsserver

import (
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/uring"
)

// maxViews bounds the files that a connection keeps in view until its replies have been flushed.
const maxViews = 16

// view returns a look at the call's file that lasts until the flush, or nil. It is for the loop.
func (r *request) view() *folder.View {
	c := r.conn
	for i := range c.viewCount {
		// A read that reaches the end needs a new look, since the file may have grown.
		if v := &c.views[i]; v.Covers(&r.handle, r.offset, r.count+1) {
			return v
		}
	}
	if c.viewCount == maxViews {
		return nil
	}
	file, err := r.open(false)
	if err != nil {
		return nil
	}
	v := &c.views[c.viewCount]
	if c.viewCount++; c.viewCount == 1 {
		c.endpoint.Vector.AfterFlush((*viewCloser)(c))
	}
	if v.Look(&r.caller, file) != nil {
		return nil
	}
	return v
}

type viewCloser connection

func (c *viewCloser) Run() {
	for i := range c.viewCount {
		c.views[i].Close()
	}
	c.viewCount = 0
}

// lend answers a READ with the file's own memory, if it can.
func (r *request) lend() bool {
	if !r.session.InMemory || !r.CanLend(r.count) {
		return false
	}
	v := r.view()
	if v == nil {
		return false
	}
	data := v.Borrow(&r.caller, r.offset, r.count)
	if data != nil {
		r.encodeRead(v, len(data), r.offset+uint64(len(data)) == v.Attributes.Size)
		r.Lend(data)
	}
	return data != nil
}

// readOnRing starts a READ from a disk, and reports whether it has. Reads that arrive together then share one
// system call, and one that must wait for the disk needs no worker.
func (r *request) readOnRing() bool {
	ring := r.conn.endpoint.Vector.Ring()
	if ring == nil {
		return false
	}
	v := r.view()
	if v == nil {
		return false
	}
	var fd int
	if r.ownView, fd, r.moved = v.Prepare(&r.caller, r.offset, r.count); r.moved == 0 {
		return false
	}
	entry := ring.Next((*ringRead)(r))
	if entry == nil {
		r.ownView.Close()
		return false
	}
	entry.Op, entry.FD, entry.Offset = uring.OpRead, int32(fd), r.offset
	entry.SetBuffer(r.Buffer()[:r.moved])
	return true
}

type ringRead request

// Completed leaves anything but plain success to a worker.
func (rr *ringRead) Completed(result int32) {
	r := (*request)(rr)
	if r.ownView.Close(); int(result) != r.moved {
		r.runOnWorker()
		return
	}
	r.encodeRead(&r.ownView, r.moved, r.offset+uint64(r.moved) == r.ownView.Attributes.Size)
	r.SetPayload(r.moved, true)
	r.reply()
}

func (r *request) read() error {
	var v *folder.View
	if r.caller.NoWait {
		v = r.view()
	}
	if v == nil {
		file, err := r.open(false)
		if err != nil {
			return err
		}
		v = &r.ownView
		defer v.Close()
		if err := v.Look(&r.caller, file); err != nil {
			return err
		}
	}
	n, end, err := v.Read(&r.caller, r.Buffer()[:r.count], r.offset)
	if err == nil {
		r.encodeRead(v, n, end)
		r.SetPayload(n, true)
	}
	return err
}

func (r *request) encodeRead(v *folder.View, n int, end bool) {
	v.Attributes.EncodeOptional(&r.Results)
	r.Results.Uint32(uint32(n))
	r.Results.Bool(end)
	r.Results.Uint32(uint32(n))
	r.moved = n
}
