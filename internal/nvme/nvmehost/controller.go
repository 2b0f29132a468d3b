package nvmehost

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/rdma"
)

const (
	keepAliveTimeout  = 15 * time.Second
	keepAliveInterval = 2 * time.Second
	// adminTimeout bounds a keep-alive, and so how long a dead path goes unnoticed.
	adminTimeout = 5 * time.Second
	maxQueueSize = 256
)

// controller is one association: an admin queue, and I/O queues once it serves a path.
type controller struct {
	*driver
	route     engine.Route
	subsystem string
	failed    func(error)
	realm     *engine.Realm
	id        uint16
	queueSize int
	identity  nvme.Controller
	admin     *queue
	queues    []*queue

	background sync.WaitGroup
}

// associate connects and enables a controller.
func (d *driver) associate(ctx context.Context, v *engine.Vector, route engine.Route, subsystem string, failed func(error)) (*controller, error) {
	c := &controller{driver: d, route: route, subsystem: subsystem, failed: failed, realm: d.Engine.NewRealm(rdma.RemoteRead | rdma.RemoteWrite)}
	var err error
	if c.admin, err = c.connect(ctx, v, 0, nvme.AdminQueueSize); err == nil {
		err = c.enable(ctx)
	}
	if err != nil {
		c.Close(false)
		return nil, err
	}
	return c, nil
}

func (c *controller) connect(ctx context.Context, v *engine.Vector, id uint16, size int) (q *queue, err error) {
	q = &queue{size: size, failed: c.failed}
	if c.Scheme == "nvme+tcp" {
		err = c.dialTCP(ctx, v, q)
	} else {
		err = c.dialRDMA(ctx, v, q, id)
	}
	if err != nil {
		return nil, err
	}
	c.queues = append(c.queues, q)

	data := nvme.ConnectData{HostID: c.hostID, Controller: c.id}
	copy(data.Subsystem[:], c.subsystem)
	copy(data.Host[:], c.hostNQN)
	command := nvme.NewCommand(nvme.OpFabrics, nvme.FabricsConnect)
	command.SetDword(10, uint32(id)<<16)
	command.SetDword(11, uint32(size-1)|nvme.NoFlowControl)
	if id == 0 {
		data.Controller = nvme.AnyController
		command.SetDword(12, uint32(keepAliveTimeout.Milliseconds()))
	}
	result, err := q.exec(ctx, command, nvme.Marshal(&data))
	status, _ := errors.AsType[nvme.Status](err)
	switch {
	case status.Code() == nvme.ConnectInvalidHost:
		return nil, fmt.Errorf("%w: the server does not allow the host %s", initiator.ErrDenied, c.hostNQN)
	case status.Code() == nvme.ConnectInvalid && id == 0 && (uint32(result) == nvme.WrongSubsystem || uint32(result) == 1|256<<16):
		return nil, fmt.Errorf("%w: the server has no subsystem %q", initiator.ErrNotFound, c.subsystem)
	case err != nil:
		return nil, err
	}
	if err := c.authenticate(ctx, q, result); err != nil {
		return nil, err
	}
	if id == 0 {
		c.id = uint16(result)
	}
	return q, nil
}

func (c *controller) getProperty(ctx context.Context, offset uint32) (uint64, error) {
	command := nvme.NewCommand(nvme.OpFabrics, nvme.FabricsPropertyGet)
	if command.SetDword(11, offset); offset == nvme.PropertyCapabilities {
		command.SetDword(10, 1) // eight bytes
	}
	return c.admin.exec(ctx, command, nil)
}

// configure sets the configuration, and waits until the status under mask is the wanted one.
func (c *controller) configure(ctx context.Context, config uint32, mask, wanted uint64) error {
	command := nvme.NewCommand(nvme.OpFabrics, nvme.FabricsPropertySet)
	command.SetDword(11, nvme.PropertyConfiguration)
	command.SetDword(12, config|nvme.ConfigEntrySizes)
	_, err := c.admin.exec(ctx, command, nil)
	for pause := 50 * time.Microsecond; err == nil; pause = min(2*pause, 50*time.Millisecond) {
		var status uint64
		switch status, err = c.getProperty(ctx, nvme.PropertyStatus); {
		case err != nil || status&mask == wanted:
			return err
		case status&nvme.StatusFatal != 0:
			return errors.New("the controller reports a fatal error")
		}
		time.Sleep(pause)
	}
	return err
}

func (c *controller) enable(ctx context.Context) error {
	capabilities, err := c.getProperty(ctx, nvme.PropertyCapabilities)
	if err != nil {
		return err
	}
	if capabilities>>48&0xf != 0 {
		return errors.New("the controller does not work with 4 KiB pages")
	}
	if err := c.configure(ctx, nvme.ConfigEnable, nvme.StatusReady, nvme.StatusReady); err != nil {
		return err
	}
	page, err := c.identify(ctx, nvme.IdentifyController, 0)
	if err != nil {
		return err
	}
	err = nvme.Unmarshal(page, &c.identity)
	if c.queueSize = min(int(uint16(capabilities))+1, maxQueueSize); c.identity.MAXCMD != 0 {
		c.queueSize = min(c.queueSize, int(c.identity.MAXCMD))
	}
	return err
}

func (c *controller) identify(ctx context.Context, kind uint8, namespace uint32) ([]byte, error) {
	command, page := nvme.NewCommand(nvme.OpIdentify, namespace), make([]byte, nvme.IdentifySize)
	command.SetDword(10, uint32(kind))
	_, err := c.admin.exec(ctx, command, page)
	return page, err
}

func (c *controller) readLog(ctx context.Context, id uint8, offset, length int) ([]byte, error) {
	command, page := nvme.NewCommand(nvme.OpGetLogPage, 0), make([]byte, length)
	command.SetDword(10, uint32(id)|uint32(length/4-1)<<16)
	command.SetQword(12, uint64(offset))
	_, err := c.admin.exec(ctx, command, page)
	return page, err
}

func (c *controller) setFeature(ctx context.Context, id uint8, value uint32) (uint64, error) {
	command := nvme.NewCommand(nvme.OpSetFeatures, 0)
	command.SetDword(10, uint32(id))
	command.SetDword(11, value)
	return c.admin.exec(ctx, command, nil)
}

// keepAlive runs until the admin queue is gone, whether or not anyone polls.
func (c *controller) keepAlive() {
	ticker := time.NewTicker(keepAliveInterval)
	defer ticker.Stop()
	for {
		select {
		case <-c.admin.endpoint.Gone():
			return
		case <-ticker.C:
		}
		ctx, cancel := context.WithTimeout(context.Background(), adminTimeout)
		_, err := c.admin.exec(ctx, nvme.NewCommand(nvme.OpKeepAlive, 0), nil)
		if cancel(); err != nil {
			c.failed(err)
		}
	}
}

// Close implements initiator.Link.
func (c *controller) Close(orderly bool) {
	for _, q := range c.queues {
		if q != c.admin {
			q.endpoint.Shut(engine.ErrFinished)
		}
	}
	if c.admin != nil {
		if orderly {
			ctx, cancel := context.WithTimeout(context.Background(), adminTimeout)
			_ = c.configure(ctx, nvme.ConfigEnable|nvme.ConfigShutdown, nvme.StatusShutdownMask, nvme.StatusShutDown) // only a courtesy
			cancel()
		}
		c.admin.endpoint.Shut(engine.ErrFinished)
	}
	c.background.Wait()
	c.realm.Release()
}
