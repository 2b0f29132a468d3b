package nvmehost

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/google/uuid"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
)

// maxDiscard keeps one discard short enough to finish within a timeout.
const maxDiscard = 1 << 30

// link is a controller that carries one namespace's I/O on a path.
type link struct {
	*controller
	path       *initiator.Path
	nsid       uint32
	blockShift int
	info       initiator.Info
}

// Connect implements initiator.Driver.
func (d *driver) Connect(ctx context.Context, path *initiator.Path) (initiator.Link, error) {
	subsystem, err := d.name.Full(func() ([]initiator.Offer, error) { return d.discover(ctx, path.Control, path.Route) })
	if err != nil {
		return nil, err
	}
	c, err := d.associate(ctx, path.Control, path.Route, subsystem, path.Fail)
	if err != nil {
		return nil, err
	}
	l := &link{controller: c, path: path}
	for _, step := range []func(context.Context) error{l.chooseNamespace, l.enableEvents, l.describe, l.connectQueues} {
		if err := step(ctx); err != nil {
			c.Close(false)
			return nil, err
		}
	}
	c.background.Go(c.keepAlive)
	if c.identity.OAES&nvme.EventsNamespace != 0 {
		c.background.Go(l.followSize)
	}
	return l, nil
}

func (l *link) Info() initiator.Info { return l.info }

func (l *link) chooseNamespace(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.namespace == 0 {
		active, err := l.identify(ctx, nvme.IdentifyActive, 0)
		if err != nil {
			return err
		}
		l.namespace = binary.LittleEndian.Uint32(active)
	}
	if l.nsid = l.namespace; l.nsid == 0 {
		return fmt.Errorf("%w: the subsystem has no namespace", initiator.ErrNotFound)
	}
	return nil
}

func (l *link) enableEvents(ctx context.Context) (err error) {
	if l.identity.OAES&nvme.EventsNamespace != 0 {
		_, err = l.setFeature(ctx, nvme.FeatureEvents, nvme.EventsNamespace)
	}
	return err
}

func (l *link) identifyNamespace(ctx context.Context) (*nvme.Namespace, error) {
	var ns nvme.Namespace
	page, err := l.identify(ctx, nvme.IdentifyNamespace, l.nsid)
	if err == nil {
		err = nvme.Unmarshal(page, &ns)
	}
	status, _ := errors.AsType[nvme.Status](err)
	switch format := ns.Format(); {
	case status.Code() == nvme.InvalidNamespace || err == nil && ns.NCAP == 0:
		return nil, fmt.Errorf("%w: the subsystem has no namespace %d", initiator.ErrNotFound, l.nsid)
	case err != nil:
		return nil, err
	case format.MetadataSize != 0 || format.Shift < 9 || format.Shift > 16 || ns.NSZE>>(63-format.Shift) != 0:
		return nil, fmt.Errorf("cannot use %d blocks of 2^%d bytes with %d of metadata", ns.NSZE, format.Shift, format.MetadataSize)
	}
	return &ns, nil
}

func (c *controller) maxTransfer() int {
	if mdts := c.identity.MDTS; mdts != 0 && mdts < 8 {
		return 4096 << mdts
	}
	return engine.MaxBuffer
}

func (l *link) describe(ctx context.Context) error {
	ns, err := l.identifyNamespace(ctx)
	if err != nil {
		return err
	}
	id, shift := &l.identity, int(ns.Format().Shift)
	l.blockShift = shift
	l.info = initiator.Info{
		Name: l.subsystem, ID: l.identifier(ctx, ns), Model: nvme.Text(id.MN[:]), Serial: nvme.Text(id.SN[:]),
		Size: int64(ns.NSZE) << shift, BlockSize: 1 << shift, PhysicalBlockSize: 1 << shift, ReadOnly: ns.NSATTR&1 != 0,
		MaxTransfer: l.maxTransfer(), Fabric: string(cmp.Or(l.admin.endpoint.Fabric, "tcp")),
	}
	if ns.NSFEAT&nvme.NamespaceOptimal != 0 {
		l.info.PhysicalBlockSize *= int(ns.NPWG) + 1
	}
	if id.ONCS&nvme.SupportsDSM != 0 {
		l.info.MaxDiscard = maxDiscard
	}
	if id.ONCS&nvme.SupportsWriteZeroes != 0 {
		if l.info.MaxWriteZeroes = int64(l.maxTransfer()); l.info.Model == nvme.Model { // others may apply MDTS
			l.info.MaxWriteZeroes = min(int64(nvme.MaxBlocks)<<shift, maxDiscard)
		}
	}
	if id.FUSES&1 != 0 && l.queueSize > 2 {
		blocks := id.ACWU
		if ns.NSFEAT&nvme.NamespaceAtomics != 0 && ns.NACWU != 0 {
			blocks = ns.NACWU
		}
		l.info.MaxCompareAndWrite = min((int(blocks)+1)<<shift, l.maxTransfer()/2)
	}
	return nil
}

// identifier returns the best name that the namespace has. Controllers before revision 1.3 have no descriptors.
func (l *link) identifier(ctx context.Context, ns *nvme.Namespace) string {
	if list, err := l.identify(ctx, nvme.IdentifyDescriptors, l.nsid); err == nil {
		if id, err := uuid.FromBytes(nvme.FindDescriptor(list, nvme.DescriptorUUID)); err == nil && id != uuid.Nil {
			return id.String()
		}
	}
	if ns.NGUID != [16]byte{} {
		return hex.EncodeToString(ns.NGUID[:])
	}
	if ns.EUI64 != [8]byte{} {
		return hex.EncodeToString(ns.EUI64[:])
	}
	return ""
}

func (l *link) connectQueues(ctx context.Context) error {
	count := len(l.path.Ports)
	granted, err := l.setFeature(ctx, nvme.FeatureQueues, uint32(count-1)*0x10001)
	if err != nil {
		return err
	}
	if most := int(min(uint16(granted), uint16(granted>>16))) + 1; most < count {
		return fmt.Errorf("the controller allows %d I/O queues, not %d: ask for fewer", most, count)
	}
	if l.queueSize < 2 {
		return initiator.ProtocolError("queues of %d entries", l.queueSize)
	}
	inCapsule := 0
	if id := &l.identity; id.ICDOFF == 0 && (l.Scheme == "nvme+tcp" || id.SGLS&nvme.SGLsOffset != 0) {
		inCapsule = max(int(min(id.IOCCSZ, engine.MaxBuffer/16))*16-nvme.CommandSize, 0)
	}
	for i, port := range l.path.Ports {
		q, err := l.connect(ctx, port.Vector, uint16(i+1), l.queueSize)
		if err != nil {
			return err
		}
		depth := l.queueSize - 1
		channel := &ioChannel{queue: q, port: port, namespace: l.nsid, blockShift: l.blockShift, depth: depth, room: depth}
		port.Vector.Call(func() { q.io, q.inCapsule = channel, inCapsule })
		port.Open(channel, depth)
	}
	return nil
}

// followSize keeps an asynchronous event request open, until the admin queue is gone.
func (l *link) followSize() {
	for {
		event, err := l.admin.exec(context.Background(), nvme.NewCommand(nvme.OpAsyncEvent, 0), nil)
		if err != nil {
			return
		}
		if uint8(event>>16) != nvme.LogChangedNamespaces {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), adminTimeout)
		var ns *nvme.Namespace
		if _, err = l.readLog(ctx, nvme.LogChangedNamespaces, 0, nvme.IdentifySize); err == nil {
			ns, err = l.identifyNamespace(ctx)
		}
		if err == nil && (int(ns.Format().Shift) != l.blockShift || l.identifier(ctx, ns) != l.info.ID) {
			err = errors.New("the namespace was replaced")
		}
		if cancel(); err != nil {
			l.path.Fail(err)
			return
		}
		l.path.Resized(int64(ns.NSZE) << l.blockShift)
	}
}

// Fence implements initiator.Fencer. NVMe 1.4 has no such command, so only Millrace servers are asked.
func (l *link) Fence(ctx context.Context, failed initiator.Link) (err error) {
	if l.info.Model == nvme.Model {
		command := nvme.NewCommand(nvme.OpFence, 0)
		command.SetDword(10, uint32(failed.(*link).id))
		_, err = l.admin.exec(ctx, command, nil)
	}
	return err
}
