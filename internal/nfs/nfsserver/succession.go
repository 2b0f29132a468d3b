package nfsserver

import (
	"sync"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/oncrpc"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
)

// successions knows which connection has claimed each token last.
type successions struct {
	mu      sync.Mutex
	holders map[nfs.Token]*connection
}

// claim serves nfs.Claim. A write of the predecessor that has started holds its file's lock until it is done.
func (s *successions) claim(c *connection, call *rpcserver.Call) {
	token := call.Args.Fixed(len(c.token))
	if call.Args.Bad {
		call.Refuse(oncrpc.GarbageArguments)
		return
	}
	s.leave(c)
	c.token = nfs.Token(token)
	s.mu.Lock()
	if old := s.holders[c.token]; old != nil {
		old.endpoint.End(errSuperseded)
		old.closed.Store(true)
	} else if s.holders == nil {
		s.holders = map[nfs.Token]*connection{}
	}
	s.holders[c.token] = c
	s.mu.Unlock()
	call.Finish()
}

func (s *successions) leave(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holders[c.token] == c {
		delete(s.holders, c.token)
	}
}
