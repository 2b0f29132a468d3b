package nvmetarget

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/target"
)

const (
	version = 1<<16 | 4<<8
	// capabilities: the queue size, contiguous queues, 30 s to become ready, and the NVM command set.
	capabilities = maxQueueSize - 1 | 1<<16 | 60<<24 | 1<<37
	// keepAliveGrace covers a host whose keep-alive is a little late.
	keepAliveGrace = time.Second
)

var errKeepAlive = errors.New("the host's keep-alive did not come")

// controller is one host's association with a subsystem.
type controller struct {
	server     *server
	id         uint16
	subsystem  string
	caller     target.Caller
	hostID     [16]byte
	admin      *queue
	attachment *target.Attachment // nil for discovery

	writeThrough atomic.Bool // the host has turned the write cache off

	keepAlive time.Duration
	timer     reactor.Timer
	features  map[featureKey]uint32
	events    events

	mu             sync.Mutex
	config, status uint32
	queues         map[uint16]*queue // the I/O queues
	queueCount     int
}

func (c *controller) disks() []*target.Disk {
	if c.attachment == nil {
		return nil
	}
	return c.attachment.Export().Disks
}

func (c *controller) namespace(id uint32) *target.Disk {
	return c.attachment.Export().Disk(uint64(id) - 1)
}

func (c *controller) keptAlive() {
	v := c.admin.endpoint.Vector
	if v.StopTimer(&c.timer); c.keepAlive > 0 {
		v.StartTimer(&c.timer, c.keepAlive+keepAliveGrace, (*keepAliveExpiry)(c))
	}
}

type keepAliveExpiry controller

func (c *keepAliveExpiry) Run() { c.admin.endpoint.Close(errKeepAlive) }

// queueClosed ends the association with its admin queue. Hosts close I/O queues before they shut down.
func (c *controller) queueClosed(q *queue) {
	if q != c.admin {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.queues[q.id] == q { // one that never authenticated has no place there
			delete(c.queues, q.id)
		}
		return
	}
	q.endpoint.Vector.StopTimer(&c.timer)
	c.events.cancel()
	c.server.unregister(c)
	if c.attachment != nil {
		c.attachment.End(engine.ErrFinished)
	}
}

func (c *controller) ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.config&nvme.ConfigEnable != 0 && c.status&nvme.StatusReady != 0
}

func (c *controller) getProperty(cmd *command) {
	c.mu.Lock()
	values := map[uint32]uint64{
		nvme.PropertyCapabilities: capabilities, nvme.PropertyVersion: version,
		nvme.PropertyConfiguration: uint64(c.config), nvme.PropertyStatus: uint64(c.status),
	}
	c.mu.Unlock()
	offset, wide := cmd.Dword(11), cmd.Dword(10)&7 == 1
	if value, ok := values[offset]; ok && wide == (offset == nvme.PropertyCapabilities) {
		cmd.succeed(value)
	} else {
		cmd.fail(nvme.InvalidField)
	}
}

func (c *controller) setProperty(cmd *command) {
	if cmd.Dword(11) != nvme.PropertyConfiguration || cmd.Dword(10)&7 != 0 {
		cmd.fail(nvme.InvalidField)
		return
	}
	config := cmd.Dword(12)
	c.mu.Lock()
	raised, dropped := config&^c.config, c.config&^config
	c.config = config
	c.mu.Unlock()
	switch {
	case dropped&nvme.ConfigEnable != 0:
		c.reset()
	case raised&nvme.ConfigShutdownMask != 0:
		c.shutDown()
	case raised&nvme.ConfigEnable == 0:
	case config&0x3ff0 != 0: // a command set, page size or arbitration that is not offered
		c.setStatus(nvme.StatusFatal, 0)
	default:
		c.setStatus(nvme.StatusReady, nvme.StatusShutdownMask)
	}
	cmd.succeed(0)
}

func (c *controller) setStatus(set, cleared uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.status = c.status&^cleared | set
}

// shutDown reports completion only once all namespaces are flushed.
func (c *controller) shutDown() {
	c.setStatus(nvme.StatusShuttingDown, nvme.StatusShutdownMask)
	c.admin.onEveryDisk(target.Flush, func(err error) {
		if err != nil && target.IsVolumeFault(err) {
			c.setStatus(nvme.StatusFatal, 0)
		} else {
			c.setStatus(nvme.StatusShutDown, nvme.StatusShutdownMask)
		}
	})
}

// reset closes the I/O queues, and stops being ready only once none of their writes can still land.
func (c *controller) reset() {
	c.events.cancel()
	c.events, c.features = events{}, nil
	c.writeThrough.Store(false)
	c.mu.Lock()
	queues := slices.Collect(maps.Values(c.queues))
	c.queueCount = maxIOQueues
	c.mu.Unlock()
	admin := c.admin.endpoint
	admin.Hold()
	go func() {
		for _, q := range queues {
			q.endpoint.End(fmt.Errorf("%w by a controller reset", engine.ErrFinished))
			<-q.endpoint.Gone()
		}
		admin.Vector.Call(func() {
			c.admin.onEveryDisk(target.Barrier, func(error) {
				c.mu.Lock()
				defer c.mu.Unlock()
				if c.config&nvme.ConfigEnable == 0 {
					c.status = 0
				}
			})
			admin.Unhold()
		})
	}()
}
