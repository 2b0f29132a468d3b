package ublk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/uring"
)

const controlPath = "/dev/ublk-control"

// Control is the driver's control device. One goroutine at a time may use it.
type Control struct {
	fd       int
	ring     *uring.Ring
	payload  []byte // off the heap, since the kernel is given its address
	result   int32
	finished bool
}

// Open finds the driver, or says what is missing.
func Open() (*Control, error) { return open(controlPath) }

func open(path string) (*Control, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENODEV), errors.Is(err, unix.ENXIO):
		return nil, fmt.Errorf("there is no %s: load the driver with modprobe ublk_drv, which needs Linux 6.4 or later", path)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("cannot open %s (%w): only root can make a block device", path, err)
	case err != nil:
		return nil, fmt.Errorf("cannot open %s: %w", path, err)
	}
	c := &Control{fd: fd}
	if c.ring, err = uring.New(nil, 1, true); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("ublk needs io_uring, which kernel.io_uring_disabled or a container may forbid: %w", err)
	}
	if c.payload, err = offheap.Alloc(os.Getpagesize()); err != nil {
		c.ring.Close()
		_ = unix.Close(fd)
		return nil, err
	}
	return c, nil
}

// Close follows that of its devices.
func (c *Control) Close() {
	c.ring.Close()
	offheap.Free(c.payload)
	_ = unix.Close(c.fd)
}

// run sends a command and waits. The payload, if any, is a pointer to a structure, which the kernel may change.
func (c *Control) run(command, device uint32, data uint64, payload any) error {
	runtime.LockOSThread() // a command belongs to the thread that submitted it
	defer runtime.UnlockOSThread()
	argument := controlArgument{Device: device, Queue: noQueue, Data: data}
	if payload != nil {
		size, err := binary.Encode(c.payload, binary.NativeEndian, payload)
		if err != nil {
			return err
		}
		argument.Address, argument.Length = uring.AddressOf(c.payload), uint16(size)
	}
	entry := c.ring.Next((*controlCompleter)(c))
	if entry == nil {
		return unix.EBUSY
	}
	entry.Op, entry.FD, entry.Offset = uring.OpCommand, int32(c.fd), uint64(command)
	_, _ = binary.Encode(entry.WideCommand()[:], binary.NativeEndian, argument) // it fits
	for c.finished = false; !c.finished; c.ring.Poll() {
		if err := c.ring.Enter(true); err != nil {
			return err
		}
	}
	if c.result < 0 {
		return unix.Errno(-c.result)
	}
	if payload == nil {
		return nil
	}
	_, err := binary.Decode(c.payload, binary.NativeEndian, payload)
	return err
}

type controlCompleter Control

func (c *controlCompleter) Completed(result int32) { c.result, c.finished = result, true }
