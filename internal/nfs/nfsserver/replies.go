package nfsserver

import (
	"hash/maphash"
	"net/netip"
	"sync"

	"github.com/millrace-storage/millrace/internal/fifo"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
)

// maxReplies bounds the reply cache. The oldest reply goes first.
const maxReplies = 1 << 15

var argumentSeed = maphash.MakeSeed()

// replyKey has no port, since a host repeats a call on a new connection.
type replyKey struct {
	host                 netip.Addr
	xid, procedure, user uint32
	handle               folder.Handle
	arguments            uint64 // their hash
}

type cachedReply struct {
	mu      sync.Mutex // held while the call runs, so that its repetition waits
	results []byte
}

// replyCache has the results of recent calls that must not run twice. It is safe for concurrent use.
type replyCache struct {
	mu      sync.Mutex
	replies map[replyKey]*cachedReply
	order   fifo.Queue[replyKey]
}

// claim returns the call's entry, locked. It returns nil if the caller may not wait for that.
func (c *replyCache) claim(r *request) *cachedReply {
	key := replyKey{r.conn.endpoint.Peer.Remote.Addr(), r.XID, r.Number, r.caller.User, r.handle, maphash.Bytes(argumentSeed, r.Args.Rest)}
	c.mu.Lock()
	entry := c.replies[key]
	if entry == nil {
		if c.replies == nil {
			c.replies = map[replyKey]*cachedReply{}
		} else if c.order.Len() == maxReplies {
			delete(c.replies, c.order.Pop())
		}
		entry = new(cachedReply)
		c.replies[key] = entry
		c.order.Push(key)
	}
	if c.mu.Unlock(); !r.caller.NoWait {
		entry.mu.Lock()
	} else if !entry.mu.TryLock() {
		return nil
	}
	return entry
}
