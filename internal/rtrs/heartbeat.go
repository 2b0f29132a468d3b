package rtrs

import (
	"fmt"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// HeartbeatInterval is how often each end asks for a sign of life. It is a variable so that tests can shorten it.
var HeartbeatInterval = 5 * time.Second

const maxSilentBeats = 6

var errSilent = fmt.Errorf("no heartbeat for %v", maxSilentBeats*HeartbeatInterval)

// heartbeat watches a path from its connection 0, at either end.
type heartbeat struct {
	conn   *engine.Conn // nil until it has started
	timer  reactor.Timer
	silent int
}

func (h *heartbeat) start(conn *engine.Conn) {
	h.conn = conn
	conn.Vector.StartTimer(&h.timer, HeartbeatInterval, h)
}

func (h *heartbeat) stop() {
	if h.conn != nil {
		h.conn.Vector.StopTimer(&h.timer)
	}
}

// Run is one beat.
func (h *heartbeat) Run() {
	if h.silent++; h.silent > maxSilentBeats {
		h.conn.Close(errSilent)
		return
	}
	h.send(kindHeartbeat)
	h.start(h.conn)
}

func (h *heartbeat) send(immediate uint32) {
	if h.conn != nil && !h.conn.Closing() {
		h.conn.WriteImmediate(nil, rdma.Local{}, rdma.Remote{}, immediate, nil)
	}
}

// heard notes a sign of life, and reports whether that is all that the immediate was.
func (h *heartbeat) heard(immediate uint32) bool {
	h.silent = 0
	kind := immediate &^ payloadMask
	if kind == kindHeartbeat {
		h.send(kindHeartbeatAck)
	}
	return kind == kindHeartbeat || kind == kindHeartbeatAck
}
