// Package ublk makes an open volume a local block device, through Linux's ublk driver.
package ublk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/bits"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
)

const (
	queueDepth  = 128
	maxTransfer = 512 << 10
	// nodeTimeout is how long udev may take to make a device's node.
	nodeTimeout = 5 * time.Second
)

// Device is a block device that is being served.
type Device struct {
	// Path is its node.
	Path string

	control *Control
	id      uint32
	fd      int // of its character device, or -1
	log     *slog.Logger
	serving sync.WaitGroup
	failed  chan error
}

// describe turns what a server says of a volume into what the kernel needs.
func describe(info millrace.Info) (parameters, error) {
	page, block := os.Getpagesize(), max(info.BlockSize, 1<<sectorShift)
	physical := max(block, 1<<(bits.Len(uint(max(info.PhysicalBlockSize, 1)))-1))
	switch {
	case block > page:
		return parameters{}, fmt.Errorf("the volume has blocks of %d bytes, and ublk allows at most %d", block, page)
	case info.Size < int64(block):
		return parameters{}, fmt.Errorf("the volume has %d bytes, less than one block", info.Size)
	case info.MaxTransfer < page:
		return parameters{}, fmt.Errorf("the server takes %d bytes at a time, and ublk needs %d", info.MaxTransfer, page)
	}
	sectors := func(size int64) int64 { return size &^ int64(block-1) >> sectorShift }
	shift := func(size int) uint8 { return uint8(bits.TrailingZeros(uint(size))) }
	p := parameters{
		Parts: hasBasic, Attributes: attributeReadOnly, Sectors: uint64(sectors(info.Size)),
		BlockShift: shift(block), PhysicalShift: shift(physical), SmallestShift: shift(physical), OptimalShift: shift(max(physical, page)),
		MaxSectors: uint32(min(info.MaxTransfer, maxTransfer) &^ (page - 1) >> sectorShift),
	}
	p.Length = uint32(binary.Size(p))
	if !info.ReadOnly {
		p.Parts, p.Attributes = hasBasic|hasDiscard, attributeVolatileCache|attributeFUA
		p.DiscardGranularity, p.MaxDiscardSegments = uint32(physical), 1
		p.MaxDiscardSectors = uint32(sectors(min(info.MaxDiscard, math.MaxInt32)))
		p.MaxZeroesSectors = uint32(sectors(min(info.MaxWriteZeroes, math.MaxInt32)))
	}
	return p, nil
}

// Map serves a volume as a block device, on its poll queues if it has any. The volume must outlive it.
func (c *Control) Map(volume *millrace.Device, log *slog.Logger) (*Device, error) {
	info := volume.Info()
	p, err := describe(info)
	if err != nil {
		return nil, err
	}
	if tail := info.Size - int64(p.Sectors<<sectorShift); tail != 0 {
		log.Warn("the volume ends in a part of a block, which the device leaves out", "bytes", tail)
	}
	count, open := info.Queues, volume.Queue
	if info.PollQueues > 0 {
		count, open = info.PollQueues, volume.PollQueue
	}
	request := deviceInfo{
		Queues: uint16(min(count, runtime.NumCPU())), Depth: queueDepth, MaxTransfer: p.MaxSectors << sectorShift,
		Device: anyDevice, Process: int32(os.Getpid()), Features: featureIoctlCodes,
	}
	if err := c.run(addDevice, anyDevice, 0, &request); err != nil {
		return nil, fmt.Errorf("cannot add a ublk device, which takes root and Linux 6.4 or later: %w", err)
	}
	d := &Device{
		Path: fmt.Sprint("/dev/ublkb", request.Device), control: c, id: request.Device, fd: -1, log: log,
		failed: make(chan error, request.Queues),
	}
	if err := d.start(&request, &p, open); err != nil {
		_ = d.Close() // the first error says more
		return nil, fmt.Errorf("cannot start %s: %w", d.Path, err)
	}
	return d, nil
}

func (d *Device) start(info *deviceInfo, p *parameters, open func(int) (*millrace.Queue, error)) error {
	if err := d.control.run(setParameters, d.id, 0, p); err != nil {
		return err
	}
	node := fmt.Sprint("/dev/ublkc", d.id)
	err := awaitNode(node)
	if err == nil {
		d.fd, err = unix.Open(node, unix.O_RDWR|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return err
	}
	for index := range int(info.Queues) {
		remote, err := open(index)
		if err != nil {
			return err
		}
		q, ready := &queue{device: d, index: index, remote: remote}, make(chan error, 1)
		d.serving.Go(func() { d.failed <- q.serve(int(info.MaxTransfer), ready) })
		if err := <-ready; err != nil {
			return err
		}
	}
	if err := d.control.run(startDevice, d.id, uint64(os.Getpid()), nil); err != nil {
		return err
	}
	return awaitNode(d.Path)
}

func awaitNode(path string) error {
	for deadline := time.Now().Add(nodeTimeout); ; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(path); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// Failed has the reason if the device stops before Close.
func (d *Device) Failed() <-chan error { return d.failed }

// Close removes the device, after the kernel has written out what it had cached.
func (d *Device) Close() error {
	if err := d.control.run(stopDevice, d.id, 0, nil); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("cannot stop %s: %w", d.Path, err)
	}
	d.serving.Wait()
	if d.fd >= 0 {
		_ = unix.Close(d.fd)
	}
	// The older command waits for as long as anyone has the device open.
	err := d.control.run(deleteDeviceLater, d.id, 0, nil)
	if err != nil {
		err = d.control.run(deleteDevice, d.id, 0, nil)
	}
	if err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("cannot remove %s: %w", d.Path, err)
	}
	return nil
}
