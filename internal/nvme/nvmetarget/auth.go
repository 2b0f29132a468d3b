package nvmetarget

import (
	"bytes"
	"fmt"
	"runtime"
	"time"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
	"github.com/millrace-storage/millrace/internal/target"
)

// failureGrace is how long a host that has failed keeps its connection, to learn why.
const failureGrace = 2 * time.Second

// computing bounds the cores that Diffie-Hellman takes from I/O, however many peers ask.
var computing = make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/4))

// authentication is a queue's DH-HMAC-CHAP state. Every queue authenticates for itself, and may again later.
// Until it first has, an I/O queue is unknown to its controller, and so can take nothing from it.
type authentication struct {
	exchange dhchap.Controller // a goroutine's while busy
	answer   []byte            // for the host to fetch
	done     bool              // once the answer is fetched
	busy     bool
	failed   bool
}

func authenticates(s target.Secrets) bool { return s.NVMeHostKey != "" }

// secrets returns those of the export as it is now. Discovery has none.
func (c *controller) secrets() target.Secrets {
	if c.attachment == nil {
		return target.Secrets{}
	}
	return c.attachment.Export().Secrets
}

// keyOptions completes nvme connect's line. It names variables, since the line is printed.
func keyOptions(s target.Secrets) (options string) {
	if s.NVMeHostKey != "" {
		options = ` --dhchap-secret "$MILLRACE_NVME_HOST_KEY"`
	}
	if s.NVMeControllerKey != "" {
		options += ` --dhchap-ctrl-secret "$MILLRACE_NVME_CONTROLLER_KEY"`
	}
	return options
}

func (c *command) isAuthentication() bool {
	return c.Opcode() == nvme.OpFabrics && (c.FabricsType() == nvme.FabricsAuthSend || c.FabricsType() == nvme.FabricsAuthReceive)
}

func (c *command) validateAuthentication() nvme.Status {
	switch length := c.Dword(11); {
	case c.Dword(10)&^0xff != dhchap.Selector || length == 0 || length > 2*dhchap.MaxMessage:
		return nvme.InvalidField
	case length != c.sgl.Length:
		return nvme.InvalidDataLength
	}
	return nvme.Success
}

// authenticationSend runs a step of the exchange off the loop.
func (c *command) authenticationSend() {
	q, ctrl := c.queue, c.queue.controller
	if q.auth == nil {
		q.auth = new(authentication)
	}
	a, secrets := q.auth, ctrl.secrets()
	// The keys were checked when they were configured. One that is not valid is nil, and admits nobody.
	parties := dhchap.Parties{HostNQN: ctrl.caller.Name, SubsystemNQN: ctrl.subsystem}
	parties.HostKey, _ = dhchap.ParseKey(secrets.NVMeHostKey)
	parties.ControllerKey, _ = dhchap.ParseKey(secrets.NVMeControllerKey)
	if a.busy || a.failed || parties.HostKey == nil {
		c.fail(nvme.SequenceError)
		return
	}
	a.busy, a.answer = true, nil
	message := bytes.Clone(c.data.Bytes)
	q.endpoint.Hold()
	go func() {
		var answer []byte
		var done bool
		var err error
		select {
		case computing <- struct{}{}:
			answer, done, err = a.exchange.Step(parties, message)
			<-computing
		case <-q.endpoint.Gone():
		}
		q.endpoint.Vector.Call(func() {
			if a.busy, a.answer, a.done = false, answer, done; err != nil {
				q.refuse(err)
			}
			if answer != nil || q.conclude() {
				c.succeed(0)
			} else {
				c.fail(nvme.SequenceError)
			}
			q.endpoint.Unhold()
		})
	}()
}

func (c *command) authenticationReceive() {
	switch a := c.queue.auth; {
	case a == nil || a.answer == nil:
		c.fail(nvme.SequenceError)
	case len(a.answer) > len(c.data.Bytes):
		c.fail(nvme.InvalidField)
	case !c.queue.conclude():
		c.fail(nvme.SequenceError)
	default:
		answer := a.answer
		a.answer = nil
		c.reply(answer, uint64(c.Dword(11)))
	}
}

// conclude lets in a queue whose exchange is done. It reports false if the controller has no place for it.
func (q *queue) conclude() bool {
	if !q.auth.done || !q.locked || q.closed {
		return true
	}
	if q.id == 0 {
		q.controller.keptAlive()
	} else if status, _ := q.join(q.controller, q.id); status != nvme.Success {
		q.refuse(status)
		return false
	}
	q.locked = false
	q.endpoint.Established()
	return true
}

// refuse allows a connection one failure.
func (q *queue) refuse(cause error) {
	q.locked, q.auth.failed, q.auth.done = true, true, false
	q.endpoint.Vector.Log().Warn("NVMe authentication failed", "peer", q.endpoint.Peer.Remote,
		"host", q.controller.caller.Name, "subsystem", q.controller.subsystem, "cause", cause)
	endpoint := q.endpoint
	time.AfterFunc(failureGrace, func() { endpoint.End(fmt.Errorf("%w: authentication failed", access.ErrDenied)) })
}
