package nfsclient

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcclient"
)

// command is a call whose maker waits for it.
type command struct {
	oncrpc.Procedure
	args     oncrpc.Writer
	out, in  []byte
	maxReply int
	decode   func(*oncrpc.Reader) error // runs on the loop; may be nil

	xid uint32 // kept for when it is sent again, so that the server's reply cache knows it
	rpc *rpcclient.Call
}

// caller makes a call and waits for it: on one connection, or through a session.
type caller func(*command) error

func procedure(number uint32) oncrpc.Procedure {
	return oncrpc.Procedure{Program: nfs.Program, Version: nfs.Version, Number: number}
}

// newCommand starts a call about a handle, and perhaps a name in it.
func newCommand(number uint32, handle []byte, name ...string) *command {
	c := &command{Procedure: procedure(number), decode: results(func(*oncrpc.Reader) {})}
	c.args.Opaque(handle)
	for _, text := range name {
		c.args.String(text)
	}
	return c
}

// results decodes a status, and after a success the rest.
func results(rest func(*oncrpc.Reader)) func(*oncrpc.Reader) error {
	return func(r *oncrpc.Reader) error {
		if status := nfs.Status(r.Uint32()); status != nfs.OK {
			return status
		}
		rest(r)
		return nil
	}
}

func (c *command) encode(d *driver, call *rpcclient.Call) {
	c.xid, c.rpc = d.begin(&call.Message, c.xid, c.Procedure), call
	call.Message = append(call.Message, c.args...)
	call.Out, call.In, call.SkipToData, call.MaxReply = c.out, c.in, skipToReadData, c.maxReply
}

func (c *command) decodeResults(r *oncrpc.Reader) error {
	if c.decode == nil {
		return nil
	}
	return c.decode(r)
}

func (d *driver) callerOn(ctx context.Context, conn *rpcclient.Conn) caller {
	return func(c *command) error {
		var call rpcclient.Call
		c.encode(d, &call)
		return conn.Do(ctx, &call, c.decodeResults)
	}
}

// explain adds the error that means the same in every protocol.
func explain(err error) error {
	var common error
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ENOSPC, unix.EDQUOT:
		common = initiator.ErrNoSpace
	case unix.EROFS:
		common = initiator.ErrReadOnly
	case unix.EACCES, unix.EPERM:
		common = initiator.ErrDenied
	case unix.ENOENT, unix.ESTALE:
		common = initiator.ErrNotFound
	case unix.EFBIG:
		common = initiator.ErrOutOfRange
	default:
		return err
	}
	return explained{err, common}
}

// explained reads as its error, and matches both that and the common one.
type explained struct {
	error
	common error
}

func (e explained) Unwrap() []error { return []error{e.error, e.common} }

// The codecs of the three procedures that move data.

func skipToReadData(r *oncrpc.Reader) bool {
	if nfs.Status(r.Uint32()) != nfs.OK {
		return false
	}
	nfs.SkipOptional(r)
	r.Fixed(8)
	return true
}

func encodeRange(w *oncrpc.Writer, offset int64, count int) {
	w.Uint64(uint64(offset))
	w.Uint32(uint32(count))
}

// decodeRead checks a READ's results against the bytes that were placed, and reports the end of the file.
func decodeRead(r *oncrpc.Reader, placed int) (end bool) {
	nfs.SkipOptional(r)
	count, end, length := r.Uint32(), r.Bool(), r.Uint32()
	if count != length || length != uint32(placed) || placed == 0 && !end {
		r.Fail()
	}
	return end
}

func encodeWrite(w *oncrpc.Writer, offset int64, count int, stable uint32) {
	encodeRange(w, offset, count)
	w.Uint32(stable, uint32(count))
}

func decodeWrite(r *oncrpc.Reader, sent int) (count int, committed uint32, verifier uint64) {
	nfs.SkipChange(r)
	if count = int(r.Enum(uint32(sent))); count == 0 {
		r.Fail()
	}
	return count, r.Enum(nfs.FileSync), r.Uint64()
}

func decodeCommit(r *oncrpc.Reader) (verifier uint64) {
	nfs.SkipChange(r)
	return r.Uint64()
}
