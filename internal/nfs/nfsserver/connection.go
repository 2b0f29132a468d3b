package nfsserver

import (
	"errors"
	"sync/atomic"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
	"github.com/millrace-storage/millrace/internal/target"
)

// connection is one host's connection, which may use any number of exports. It belongs to its loop.
type connection struct {
	server   *server
	endpoint *engine.Endpoint
	scheme   string
	sessions []*session
	batches  []*batch // the writes that wait for a worker, or have one, by file
	spare    []*batch
	patch    patch
	closed   atomic.Bool
	token    nfs.Token

	views     [maxViews]folder.View
	viewCount int
}

// session is a connection's use of one export.
type session struct {
	*export
	tag        folder.Tag
	attachment *target.Attachment
	lane       *target.Lane
}

func (s *server) newConnection(endpoint *engine.Endpoint, scheme string) *connection {
	return &connection{server: s, endpoint: endpoint, scheme: scheme}
}

func (c *connection) asCaller() target.Caller {
	return target.Caller{Peer: c.endpoint.Peer, Protocol: c.scheme, WantsFolder: true}
}

// session admits the host to an export when it first uses it. Knowing a handle admits nobody.
func (c *connection) session(tag folder.Tag) (*session, error) {
	for _, s := range c.sessions {
		if s.tag == tag {
			return s, nil
		}
	}
	var attachment *target.Attachment
	var lane *target.Lane
	e, err := c.server.catalog.Find(c.asCaller(), func(name string) bool { return folder.TagOf(name) == tag })
	if err == nil {
		attachment, lane, err = c.server.catalog.Attach(e.Name, c.asCaller(), c, c.endpoint)
	}
	switch {
	case errors.Is(err, target.ErrNotReady):
		return nil, nfs.TryLater
	case errors.Is(err, target.ErrNotFound):
		return nil, nfs.Stale
	case err != nil:
		return nil, nfs.Denied
	}
	// What is published has been prepared, and is not released before the lane is closed.
	s := &session{c.server.find(tag, attachment.Export().Folder), tag, attachment, lane}
	c.sessions = append(c.sessions, s)
	return s, nil
}

// Changed implements target.Listener. All news is about disks.
func (*connection) Changed(target.Change) {}

func (c *connection) Closed() {
	c.closed.Store(true)
	c.server.claims.leave(c)
	for _, s := range c.sessions {
		s.lane.Close()
	}
}

func (c *connection) Serve(call *rpcserver.Call) {
	r, _ := call.State.(*request)
	if r == nil {
		r = &request{Call: call, conn: c}
		call.State = r
	}
	r.session, r.err, r.moved, r.start, r.born = nil, nil, 0, len(call.Results), c.endpoint.Vector.Now()
	if call.Number != nfs.Write && call.Number != nfs.Read { // others may want the file's lock
		c.patch.end()
	}
	switch {
	case call.Procedure == nfs.Claim:
		c.server.claims.claim(c, call)
	case call.Program != nfs.Program && call.Program != nfs.MountProgram:
		call.Refuse(oncrpc.NoProgram)
	case call.Version != nfs.Version:
		call.Refuse(oncrpc.NoVersion, nfs.Version, nfs.Version)
	case call.Number == nfs.Null:
		call.Finish()
	case len(call.Args.Rest) > rpcserver.MaxArguments && call.Procedure != writeProcedure:
		call.Refuse(oncrpc.GarbageArguments)
	case call.Program == nfs.MountProgram:
		r.serveMount()
	case call.Number > nfs.Commit:
		call.Refuse(oncrpc.NoProcedure)
	default:
		r.serveNFS()
	}
}
