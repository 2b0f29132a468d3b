package rbd

import (
	"errors"
	"fmt"
	"sync"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/volume"
)

// handle is an opaque pointer of librados or librbd.
type handle = uintptr

// lib holds the functions of librados and librbd, which return a negated errno on failure.
var lib struct {
	create        func(cluster *handle, user string) int32
	readConfig    func(cluster handle, path *byte) int32
	readArguments func(cluster handle, variable *byte) int32
	getOption     func(cluster handle, option string, value []byte, size int) int32
	setOption     func(cluster handle, option, value string) int32
	connect       func(cluster handle) int32
	shutDown      func(cluster handle)
	clusterID     func(cluster handle, text []byte, size int) int32
	openPool      func(cluster handle, name string, pool *handle) int32
	closePool     func(pool handle)
	poolID        func(pool handle) int64
	setNamespace  func(pool handle, name string)
	lock          func(pool handle, object, name, cookie, description string, duration *unix.Timeval, flags uint8) int32
	unlock        func(pool handle, object, name, cookie string) int32

	open, openReadOnly          func(pool handle, name string, image *handle, snapshot *byte) int32
	close, flush                func(image handle) int32
	poolMetadata, imageMetadata func(owner handle, key string, value []byte, size *int) int32
	imageID                     func(image handle, text []byte, size int) int32
	size, stripeUnit            func(image handle, size *int64) int32
	resize                      func(image handle, size int64, allowShrink bool, progress, argument uintptr) int32
	notifyOn                    func(image handle, fd, kind int32) int32
	read, write                 func(image handle, offset int64, length int, data []byte) int64
	zero                        func(image handle, offset, length int64, zeroFlags, flags int32) int64
	compareAndWrite             func(image handle, offset int64, length int, expected, data []byte, mismatch *uint64, flags int32) int64

	// These are on the I/O path, and are called without reflection.
	newCompletion, startRead, startWrite, poll, result, argument, release native.Func
	// ignoreProgress is a C function that returns 0.
	ignoreProgress uintptr
}

var load = sync.OnceValue(func() error {
	err := native.Load("librbd.so.1", map[string]any{ // it brings librados
		"rados_create": &lib.create, "rados_conf_read_file": &lib.readConfig, "rados_conf_parse_env": &lib.readArguments,
		"rados_conf_get": &lib.getOption, "rados_conf_set": &lib.setOption,
		"rados_connect": &lib.connect, "rados_shutdown": &lib.shutDown,
		"rados_cluster_fsid": &lib.clusterID, "rados_ioctx_create": &lib.openPool, "rados_ioctx_destroy": &lib.closePool,
		"rados_ioctx_get_id": &lib.poolID, "rados_ioctx_set_namespace": &lib.setNamespace,
		"rados_lock_exclusive": &lib.lock, "rados_unlock": &lib.unlock,
		"rbd_open": &lib.open, "rbd_open_read_only": &lib.openReadOnly, "rbd_close": &lib.close, "rbd_flush": &lib.flush,
		"rbd_pool_metadata_get": &lib.poolMetadata, "rbd_metadata_get": &lib.imageMetadata, "rbd_get_id": &lib.imageID,
		"rbd_get_size": &lib.size, "rbd_get_stripe_unit": &lib.stripeUnit, "rbd_resize2": &lib.resize,
		"rbd_set_image_notification": &lib.notifyOn, "rbd_write_zeroes": &lib.zero, "rbd_compare_and_write": &lib.compareAndWrite,
		"rbd_aio_create_completion": &lib.newCompletion, "rbd_aio_read": &lib.startRead, "rbd_aio_write": &lib.startWrite,
		"rbd_poll_io_events": &lib.poll, "rbd_aio_get_return_value": &lib.result, "rbd_aio_get_arg": &lib.argument,
		"rbd_aio_release": &lib.release, "rbd_read": &lib.read, "rbd_write": &lib.write,
	})
	if err != nil {
		return fmt.Errorf("%w: install Ceph's client library, release 16.2.11 or later, as with apt install librbd1", err)
	}
	lib.ignoreProgress = purego.NewCallback(func(_, _, _ uintptr) uintptr { return 0 })
	return nil
})

// errBlocklisted is what every call gets once the cluster has fenced this client.
var errBlocklisted = fmt.Errorf("%w: the cluster has blocklisted it, so restart it", volume.ErrCutOff)

// check turns a function's result into an error.
func check[T int32 | int64](result T) error {
	switch errno := unix.Errno(-result); {
	case result >= 0:
		return nil
	case errors.Is(errno, unix.ESHUTDOWN):
		return errBlocklisted
	default:
		return errno
	}
}

// readText returns the string that a function writes to a buffer.
func readText(read func(buffer []byte) int32) (string, error) {
	buffer := make([]byte, 256)
	err := check(read(buffer))
	return unix.ByteSliceToString(buffer), err
}
