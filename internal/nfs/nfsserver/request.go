package nfsserver

import (
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
)

// procedure is how one kind of call is served.
type procedure struct {
	// serve decodes the arguments after the first handle, and writes the results after the status. If it fails
	// without writing any, they are filled in.
	serve func(*request, *folder.Node) error
	// absent is the number of optional items in the results of a failure.
	absent int
	// once says that a repeated call must get the first one's reply.
	once bool
}

var procedures = [...]procedure{
	nfs.GetAttr: {getAttr, 0, false}, nfs.SetAttr: {setAttr, 2, true}, nfs.Lookup: {lookup, 1, false},
	nfs.Access: {checkAccess, 1, false}, nfs.ReadLink: {readLink, 1, false}, nfs.Read: {nil, 1, false}, nfs.Write: {nil, 2, false},
	nfs.Create: {create, 2, true}, nfs.MkDir: {create, 2, true}, nfs.Symlink: {create, 2, true}, nfs.MkNod: {create, 2, true},
	nfs.Remove: {remove, 2, true}, nfs.RmDir: {remove, 2, true}, nfs.Rename: {rename, 4, true}, nfs.Link: {link, 3, true},
	nfs.ReadDir: {readDir, 1, false}, nfs.ReadDirPlus: {readDir, 1, false}, nfs.FSStat: {fsStat, 1, false},
	nfs.FSInfo: {fsInfo, 1, false}, nfs.PathConf: {pathConf, 1, false}, nfs.Commit: {nil, 2, false},
}

var (
	writeProcedure = oncrpc.Procedure{Program: nfs.Program, Version: nfs.Version, Number: nfs.Write}
	errGarbage     = oncrpc.GarbageArguments
)

// request is a call of either program. It belongs to the loop, except while a worker has it.
type request struct {
	*rpcserver.Call
	conn      *connection
	session   *session
	procedure *procedure
	caller    folder.Caller
	handle    folder.Handle
	start     int // where the status is in Results
	born      time.Duration
	err       error

	offset  uint64
	count   int // the most bytes of a READ or a listing
	moved   int
	write   folder.Write
	mountAt []string
	ownView folder.View
}

// admit finds the export, and the terms on which the caller uses it.
func (r *request) admit(tag folder.Tag) (err error) {
	if r.session, err = r.conn.session(tag); err != nil {
		return err
	}
	export := r.session.attachment.Export()
	r.caller = folder.Caller{Credential: r.Credential, ReadOnly: export.ReadOnly, NoWait: true}
	r.caller.Squash(export.NoRootSquash)
	return nil
}

func (r *request) serveNFS() {
	r.procedure = &procedures[r.Number]
	var err error
	if r.handle, err = folder.ParseHandle(r.Args.Opaque(nfs.MaxHandle)); err == nil {
		err = r.admit(r.handle.Tag())
	}
	r.Results.Uint32(uint32(nfs.OK))
	switch r.Number {
	case nfs.Read, nfs.Commit:
		r.offset, r.count = r.Args.Uint64(), int(min(r.Args.Uint32(), rpcserver.MaxPayload))
	case nfs.ReadDir, nfs.ReadDirPlus:
		r.decodeListing()
	case nfs.ReadLink:
		r.count = nfs.MaxPath + 1
	case nfs.Write:
		r.decodeWrite()
	}
	switch {
	case r.Args.Bad || err != nil:
		r.conclude(err)
		r.reply()
	case r.Number == nfs.Write:
		r.startWrite()
	case r.Number == nfs.Read && r.lend():
		r.reply()
	case r.Number != nfs.Read && r.Number != nfs.ReadLink && r.Number != nfs.ReadDir && r.Number != nfs.ReadDirPlus,
		r.Reserve(r.count, (*reserved)(r)):
		r.begin()
	}
}

type reserved request

func (b *reserved) Finished(err error) {
	if r := (*request)(b); err != nil || r.conn.closed.Load() {
		r.Refuse(oncrpc.SystemError)
	} else {
		r.begin()
	}
}

// begin serves the call here if that cannot block, and otherwise on a worker.
func (r *request) begin() {
	if r.Number == nfs.Read && !r.session.InMemory && r.readOnRing() {
		return
	}
	if r.session.InMemory || r.Number == nfs.Read {
		args := r.Args
		if r.execute() {
			r.reply()
			return
		}
		r.Args = args
	}
	r.runOnWorker()
}

func (r *request) runOnWorker() {
	r.Keep()
	if r.caller.NoWait = false; !r.session.workers.Submit(r.conn.endpoint.Vector.Loop, (*blocking)(r)) {
		r.Refuse(oncrpc.SystemError)
	}
}

type (
	blocking request
	returned request
)

func (b *blocking) Run() {
	r := (*request)(b)
	if r.conn.closed.Load() { // the host sends it again, and this one must not overtake what follows that
		r.conclude(unix.ECANCELED)
	} else {
		r.execute()
	}
	r.conn.endpoint.Vector.Post((*returned)(r))
}

func (r *returned) Run() { (*request)(r).reply() }

// execute writes the results. It reports false, and has done nothing, if it would have to wait and may not.
func (r *request) execute() bool {
	var cached *cachedReply
	if r.procedure.once {
		if cached = r.conn.server.replies.claim(r); cached == nil {
			return false
		}
		defer cached.mu.Unlock()
		if cached.results != nil {
			r.Results = append(r.Results[:r.start], cached.results...)
			return true
		}
	}
	err := r.run()
	if errors.Is(err, folder.ErrWouldBlock) {
		r.Results = r.Results[:r.start+4]
		return false
	}
	if r.conclude(err); cached != nil && !r.Args.Bad && nfs.StatusOf(err) != nfs.TryLater {
		cached.results = append([]byte(nil), r.Results[r.start:]...)
	}
	return true
}

func (r *request) run() error {
	switch {
	case r.procedure.serve != nil:
	case r.Number == nfs.Read:
		return r.read()
	default:
		return r.commit()
	}
	node, err := r.session.Find(&r.caller, &r.handle)
	if err != nil {
		return err
	}
	defer node.Close()
	return r.procedure.serve(r, node)
}

// open returns the call's file. On the loop it opens one only where that is in memory.
func (r *request) open(write bool) (*folder.File, error) {
	if r.caller.NoWait {
		if file := r.session.Cached(&r.handle, write, r.conn.endpoint.Vector.Now()); file != nil {
			return file, nil
		} else if !r.session.InMemory {
			return nil, folder.ErrWouldBlock
		}
	}
	return r.session.OpenFile(&r.caller, &r.handle, write)
}

// conclude sets the status.
func (r *request) conclude(err error) {
	if r.err = err; err == nil {
		return
	}
	binary.BigEndian.PutUint32(r.Results[r.start:], uint32(nfs.StatusOf(err)))
	if len(r.Results) == r.start+4 {
		for range r.procedure.absent {
			r.Results.Bool(false)
		}
	}
}

// reply counts the call and answers it, on the loop.
func (r *request) reply() {
	if r.session != nil && !r.conn.closed.Load() {
		r.account()
	}
	if r.Args.Bad {
		r.Refuse(oncrpc.GarbageArguments)
	} else {
		r.Finish()
	}
}

func (r *request) account() {
	vector, counters := r.conn.endpoint.Vector, &r.session.lane.Counters
	counters.Busy += vector.Now() - r.born
	switch status := nfs.StatusOf(r.err); {
	case status == nfs.IOError || errors.Is(r.err, unix.ENOSPC):
		vector.Log().Error("I/O failed", "volume", r.session.name, "procedure", r.Number, "cause", r.err)
		counters.Errors++
	case r.Number != nfs.Read && r.Number != nfs.Write: // a name that is not there is no error
		counters.Others++
	case status != nfs.OK:
		counters.Errors++
	case r.Number == nfs.Read:
		counters.Reads++
		counters.ReadBytes += uint64(r.moved)
	default:
		counters.Writes++
		counters.WrittenBytes += uint64(r.moved)
	}
}
