package nvmetarget

import (
	"errors"
	"strings"
	"time"

	"github.com/millrace-storage/millrace/internal/access"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/target"
)

// discoveryKeepAlive ends a discovery controller whose host asked for no keep-alive.
const discoveryKeepAlive = 2 * time.Minute

func (c *command) executeFabrics() {
	switch c.FabricsType() {
	case nvme.FabricsConnect:
		status, result := c.connect()
		c.complete(status, result, rdma.Local{})
	case nvme.FabricsPropertyGet:
		c.queue.controller.getProperty(c)
	case nvme.FabricsPropertySet:
		c.queue.controller.setProperty(c)
	case nvme.FabricsAuthSend:
		c.authenticationSend()
	case nvme.FabricsAuthReceive:
		c.authenticationReceive()
	default:
		c.fail(nvme.InvalidOpcode)
	}
}

func (c *command) connect() (nvme.Status, uint64) {
	q := c.queue
	id, size := uint16(c.Dword(10)>>16), int(uint16(c.Dword(11)))+1
	var data nvme.ConnectData
	switch {
	case q.controller != nil:
		return nvme.SequenceError, 0
	case uint16(c.Dword(10)) != 0:
		return nvme.ConnectFormat, 0
	case len(c.data.Bytes) != nvme.ConnectDataSize || nvme.Unmarshal(c.data.Bytes, &data) != nil:
		return nvme.InvalidDataLength, 0
	case q.announced != nil && q.announced.Queue != id:
		return nvme.ConnectInvalid, nvme.WrongQueueID
	case size < 2 || size > maxQueueSize || q.announced != nil && size > int(q.announced.SendSize)+1:
		return nvme.ConnectInvalid, nvme.WrongQueueSize
	case len(q.active) > 1: // anything sent beside Connect was checked against a queue that did not exist
		return nvme.SequenceError, 0
	}
	var status nvme.Status
	var result uint64
	if id == 0 {
		status, result = q.connectAdmin(&data, time.Duration(c.Dword(12))*time.Millisecond)
	} else {
		status, result = q.connectIO(&data, id)
	}
	if status != nvme.Success {
		q.endpoint.Vector.Log().Warn("NVMe connect refused", "peer", q.endpoint.Peer.Remote,
			"host", nvme.Text(data.Host[:]), "subsystem", nvme.Text(data.Subsystem[:]), "cause", status)
		return status, result
	}
	q.id, q.size, q.head, q.noFlowControl = id, size, 1, c.Dword(11)&nvme.NoFlowControl != 0
	if q.locked {
		return nvme.Success, uint64(q.controller.id) | nvme.ConnectAuthenticate
	}
	q.endpoint.Established()
	return nvme.Success, uint64(q.controller.id)
}

func (q *queue) connectAdmin(data *nvme.ConnectData, keepAlive time.Duration) (nvme.Status, uint64) {
	s := q.server
	ctrl := &controller{
		server: s, admin: q, subsystem: nvme.Text(data.Subsystem[:]), hostID: data.HostID, keepAlive: keepAlive,
		caller: target.Caller{Peer: q.endpoint.Peer, Protocol: "nvme+tcp", Name: nvme.Text(data.Host[:]), ID: registrantOf(data.HostID)},
		queues: map[uint16]*queue{}, queueCount: maxIOQueues,
	}
	ctrl.caller.Authenticates = authenticates
	if q.announced != nil {
		ctrl.caller.Protocol = "nvme+rdma"
	}
	export, ours := strings.CutPrefix(ctrl.subsystem, s.nqn(""))
	switch {
	case data.Controller != nvme.AnyController:
		return nvme.ConnectInvalid, nvme.WrongController
	case len(ctrl.caller.Name) > nvme.MaxNQN: // spdk_nvme_perf sends an empty one, which no name rule matches
		return nvme.ConnectInvalid, nvme.WrongHostNQN
	case ctrl.subsystem == nvme.DiscoveryNQN:
		if keepAlive == 0 {
			ctrl.keepAlive = discoveryKeepAlive
		}
	case !ours:
		return nvme.ConnectInvalid, nvme.WrongSubsystem
	default:
		var err error
		switch ctrl.attachment, q.lane, err = s.catalog.Attach(export, ctrl.caller, ctrl, q.endpoint); {
		case errors.Is(err, access.ErrDenied):
			return nvme.ConnectInvalidHost, 0
		case errors.Is(err, target.ErrNotReady): // Linux would give up for good on any other refusal
			return nvme.ControllerBusy, 0
		case err != nil:
			return nvme.ConnectInvalid, nvme.WrongSubsystem
		}
	}
	if !s.register(ctrl) {
		q.lane.Close()
		return nvme.ControllerBusy, 0
	}
	// A host sends no keep-alive while it authenticates. The login timeout bounds that.
	if q.controller, q.locked = ctrl, authenticates(ctrl.secrets()); !q.locked {
		ctrl.keptAlive()
	}
	return nvme.Success, 0
}

func (q *queue) connectIO(data *nvme.ConnectData, id uint16) (nvme.Status, uint64) {
	ctrl := q.server.lookup(data.Controller)
	switch {
	case ctrl == nil || ctrl.attachment == nil:
		return nvme.ConnectInvalid, nvme.WrongController
	case nvme.Text(data.Subsystem[:]) != ctrl.subsystem:
		return nvme.ConnectInvalid, nvme.WrongSubsystem
	case nvme.Text(data.Host[:]) != ctrl.caller.Name:
		return nvme.ConnectInvalid, nvme.WrongHostNQN
	case data.HostID != ctrl.hostID && data.HostID != [16]byte{}:
		return nvme.ConnectInvalid, nvme.WrongHostID
	case authenticates(ctrl.secrets()):
		q.controller, q.locked = ctrl, true
		return nvme.Success, 0
	}
	return q.join(ctrl, id)
}

// join makes q one of a controller's I/O queues.
func (q *queue) join(ctrl *controller, id uint16) (nvme.Status, uint64) {
	ctrl.mu.Lock()
	defer ctrl.mu.Unlock()
	switch {
	case ctrl.status&nvme.StatusReady == 0 || ctrl.config&nvme.ConfigEnable == 0 || ctrl.queues[id] != nil:
		return nvme.SequenceError, 0
	case int(id) > ctrl.queueCount:
		return nvme.ConnectInvalid, nvme.WrongQueueID
	}
	var err error
	if q.lane, err = ctrl.attachment.Join(q.endpoint); err != nil {
		return nvme.ConnectInvalidHost, 0
	}
	q.controller, ctrl.queues[id] = ctrl, q
	return nvme.Success, 0
}
