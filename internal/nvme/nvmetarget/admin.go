package nvmetarget

import (
	"fmt"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// notAborted, as an Abort's result, says that the command may yet complete in any way.
const notAborted = 1

func (c *controller) executeAdmin(cmd *command) {
	if !c.ready() {
		cmd.fail(nvme.SequenceError)
		return
	}
	switch cmd.Opcode() {
	case nvme.OpKeepAlive:
		c.keptAlive()
		cmd.succeed(0)
	case nvme.OpIdentify:
		c.identify(cmd)
	case nvme.OpGetLogPage:
		c.getLog(cmd)
	case nvme.OpGetFeatures:
		c.getFeature(cmd)
	case nvme.OpSetFeatures:
		c.setFeature(cmd)
	case nvme.OpAsyncEvent:
		c.events.await(cmd)
	case nvme.OpAbort:
		c.abort(cmd)
	case nvme.OpFence:
		c.fence(cmd)
	default:
		cmd.fail(nvme.InvalidOpcode)
	}
}

// abort stops a command that has not reached its volume. One that has runs on, and completes in its own time.
func (c *controller) abort(cmd *command) {
	queueID, id := uint16(cmd.Dword(10)), uint16(cmd.Dword(10)>>16)
	if queueID == 0 && c.events.abort(id) {
		cmd.succeed(0)
		return
	}
	c.mu.Lock()
	q := c.queues[queueID]
	c.mu.Unlock()
	if q != nil {
		q.endpoint.Vector.Post(reactor.Func(func() {
			for _, victim := range q.active {
				if victim.ID() == id {
					victim.abort()
				}
			}
		}))
	}
	cmd.succeed(notAborted)
}

// fence ends the controller that a reconnecting host has lost, before the host repeats its writes.
func (c *controller) fence(cmd *command) {
	old := c.server.lookup(uint16(cmd.Dword(10)))
	if old != nil && old != c && old.attachment != nil && old.subsystem == c.subsystem && old.hostID == c.hostID && old.caller.Name == c.caller.Name {
		old.attachment.End(fmt.Errorf("%w: its host has reconnected", engine.ErrFinished))
	}
	cmd.succeed(0)
}
