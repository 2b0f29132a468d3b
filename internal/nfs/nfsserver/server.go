// Package nfsserver serves a catalog's folders with NFSv3 and MOUNT, over RDMA and TCP.
//
// A call finishes on its connection's loop when that cannot block: anything in a folder that is in memory.
// Reads from a disk go to io_uring. The rest goes to the export's workers, and writes go there in batches.
package nfsserver

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nfs/folder"
	"github.com/millrace-storage/millrace/internal/oncrpc/rpcserver"
	"github.com/millrace-storage/millrace/internal/protocol"
	"github.com/millrace-storage/millrace/internal/state"
	"github.com/millrace-storage/millrace/internal/target"
)

// The key that signs handles is kept in the state folder, as its format's number and the key in hex.
const (
	keyFile   = "nfs-key"
	keyFormat = "1 "
	keySize   = 32
)

type server struct {
	queued  queuedWrites
	claims  successions
	catalog *target.Catalog
	key     []byte
	replies replyCache

	mu sync.Mutex
	// exports has every folder that was prepared under a name, until that is released. The catalog says which counts.
	exports map[folder.Tag][]*export
}

type export struct {
	*folder.Folder
	name, path string
	workers    target.Workers
}

// Serve implements protocol.Protocol.
func Serve(_ *engine.Engine, catalog *target.Catalog) (protocol.Server, error) {
	key, err := loadKey(catalog.State)
	s := &server{catalog: catalog, key: key, exports: map[folder.Tag][]*export{}}
	return protocol.Server{
		RDMA: func(in *engine.Incoming) {
			rpcserver.ServeRDMA(in, func(endpoint *engine.Endpoint) rpcserver.Service { return s.newConnection(endpoint, "nfs+rdma") })
		},
		TCP: func(conn *engine.TCPConn) engine.TCPHandler {
			return rpcserver.ServeTCP(conn, s.newConnection(&conn.Endpoint, "nfs"))
		},
		ConnectLine: mountLine, Prepare: s.prepare, Release: s.release,
	}, err
}

func loadKey(dir state.Dir) ([]byte, error) {
	fresh := make([]byte, keySize)
	rand.Read(fresh)
	kept, err := dir.Keep(keyFile, fmt.Appendf(nil, "%s%x\n", keyFormat, fresh))
	if err != nil {
		return nil, err
	}
	text, known := bytes.CutPrefix(bytes.TrimSpace(kept), []byte(keyFormat))
	key, err := hex.DecodeString(string(text))
	if !known || err != nil || len(key) != keySize {
		return nil, fmt.Errorf("%s is damaged, or from a later release: restore it, or delete it and mount again on every host", dir.Path(keyFile))
	}
	return key, nil
}

// mountLine names every port and version, so that Linux asks no rpcbind. It reaches MOUNT only over TCP.
func mountLine(scheme string, e *target.Export, address netip.Addr, ports map[string]uint16) string {
	transport, family, host := "tcp", "", address.String()
	if scheme == "nfs+rdma" {
		transport = "rdma"
	}
	if address.Is6() {
		family, host = "6", "'["+host+"]'"
	}
	if ports["nfs"] == 0 {
		return ""
	}
	return fmt.Sprintf("mount -t nfs -o vers=3,proto=%s%s,port=%d,mountvers=3,mountproto=tcp%[2]s,mountport=%[4]d,nolock,noacl %s:/%s /mnt",
		transport, family, ports[scheme], ports["nfs"], host, e.Name)
}

func (s *server) prepare(e *target.Export) error {
	tag := folder.TagOf(e.Name)
	if s.find(tag, e.Folder) != nil {
		return nil
	}
	opened, err := folder.Open(e.Folder, e.Name, s.key)
	if err != nil {
		return fmt.Errorf("cannot export %q: %w", e.Folder, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.exports[tag] = append(s.exports[tag], &export{Folder: opened, name: e.Name, path: e.Folder})
	return nil
}

// find returns the export with a tag and a path.
func (s *server) find(tag folder.Tag, path string) *export {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.exports[tag] {
		if e.path == path {
			return e
		}
	}
	return nil
}

func (s *server) release(name string) (err error) {
	tag := folder.TagOf(name)
	s.mu.Lock()
	released := s.exports[tag]
	delete(s.exports, tag)
	s.mu.Unlock()
	for _, e := range released {
		e.workers.Stop()
		err = errors.Join(err, e.Close())
	}
	if err != nil {
		return fmt.Errorf("volume %s could not be flushed: %w", name, err)
	}
	return nil
}
