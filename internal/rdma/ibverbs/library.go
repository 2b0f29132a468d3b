// Package ibverbs drives InfiniBand, RoCE and iWARP cards through rdma-core, which it loads at run time, so
// that the program builds without C headers and runs without the libraries.
package ibverbs

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
)

var lib struct {
	queryDevice, allocPD, deallocPD, regMR, deregMR                       native.Func
	createChannel, destroyChannel, createCQ, destroyCQ, getEvent, ackCQ   native.Func
	createSRQ, destroySRQ, modifyQP, getAsync, ackAsync                   native.Func
	createEventChannel, getCMEvent, ackCMEvent, createID, destroyID       native.Func
	bind, listen, resolveAddress, resolveRoute, setOption                 native.Func
	createQP, destroyQP, connect, accept, reject, disconnect, listDevices native.Func
	freeDevices                                                           native.Func
}

func loadLibraries() error {
	err := native.Load("libibverbs.so.1", map[string]*native.Func{
		"ibv_query_device": &lib.queryDevice, "ibv_alloc_pd": &lib.allocPD, "ibv_dealloc_pd": &lib.deallocPD,
		"ibv_reg_mr": &lib.regMR, "ibv_dereg_mr": &lib.deregMR, "ibv_create_comp_channel": &lib.createChannel,
		"ibv_destroy_comp_channel": &lib.destroyChannel, "ibv_create_cq": &lib.createCQ, "ibv_destroy_cq": &lib.destroyCQ,
		"ibv_get_cq_event": &lib.getEvent, "ibv_ack_cq_events": &lib.ackCQ, "ibv_create_srq": &lib.createSRQ,
		"ibv_destroy_srq": &lib.destroySRQ, "ibv_modify_qp": &lib.modifyQP, "ibv_get_async_event": &lib.getAsync,
		"ibv_ack_async_event": &lib.ackAsync,
	})
	if err == nil {
		err = native.Load("librdmacm.so.1", map[string]*native.Func{
			"rdma_create_event_channel": &lib.createEventChannel, "rdma_get_cm_event": &lib.getCMEvent,
			"rdma_ack_cm_event": &lib.ackCMEvent, "rdma_create_id": &lib.createID, "rdma_destroy_id": &lib.destroyID,
			"rdma_bind_addr": &lib.bind, "rdma_listen": &lib.listen, "rdma_resolve_addr": &lib.resolveAddress,
			"rdma_resolve_route": &lib.resolveRoute, "rdma_set_option": &lib.setOption, "rdma_create_qp": &lib.createQP,
			"rdma_destroy_qp": &lib.destroyQP, "rdma_connect": &lib.connect, "rdma_accept": &lib.accept,
			"rdma_reject": &lib.reject, "rdma_disconnect": &lib.disconnect, "rdma_get_devices": &lib.listDevices,
			"rdma_free_devices": &lib.freeDevices,
		})
	}
	if err != nil {
		return fmt.Errorf("%w: install rdma-core (Debian: libibverbs1, librdmacm1 and ibverbs-providers)", err)
	}
	return nil
}

// pin explains the failure of a call that locks memory.
func pin(what string, bytes int, err error) error {
	var limit unix.Rlimit
	if (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM)) && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		return fmt.Errorf("%s needs %d KiB more locked memory, and the limit is %d KiB (%w): raise it with ulimit -l, or LimitMEMLOCK in systemd",
			what, (bytes+1023)>>10, limit.Cur>>10, err)
	}
	return fmt.Errorf("cannot create %s: %w", what, err)
}

// serveEvents calls drain whenever fd is readable, for the rest of the process. Drain must read all there is.
func serveEvents(fd int32, drain func()) error {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		err = unix.SetNonblock(own, true)
	}
	if err != nil {
		return err
	}
	raw, err := os.NewFile(uintptr(own), "rdma events").SyscallConn()
	if err != nil {
		return err
	}
	go raw.Read(func(uintptr) bool { drain(); return false }) //nolint:errcheck // the file is never closed
	return nil
}

// addressOf is for memory that is off the heap, or that a live heap object holds.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
