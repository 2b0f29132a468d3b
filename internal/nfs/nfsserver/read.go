package nfsserver

import (
	"github.com/millrace-storage/millrace/internal/nfs/folder"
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
