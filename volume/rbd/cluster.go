package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// userVariable names the Ceph user where Options does not.
	userVariable  = "MILLRACE_CEPH_USER"
	threadsOption = "librados_thread_count"
)

// cacheOptions are the settings, and their only safe values, that would let librbd answer from this
// machine's memory or disk. Another gateway would not see such a write, and a crash would lose it.
var cacheOptions = map[string]string{"rbd_cache": "false", "rbd_persistent_cache_mode": "disabled"}

type login struct{ config, user string }

// cluster is a connection, with a dozen threads, that all images of one login share.
type cluster struct {
	login
	handle  handle
	id      string
	connect func() error
	users   int // under clustersMu
}

var (
	clustersMu sync.Mutex
	clusters   = map[login]*cluster{}
)

// acquireCluster returns a connected cluster, to be released.
func acquireCluster(options Options) (*cluster, error) {
	l := login{options.Config, cmp.Or(options.User, os.Getenv(userVariable), "admin")}
	clustersMu.Lock()
	c := clusters[l]
	if c == nil {
		c = &cluster{login: l}
		c.connect, clusters[l] = sync.OnceValue(c.dial), c
	}
	c.users++
	clustersMu.Unlock()
	if err := c.connect(); err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

// inBatchMode makes the threads that this goroutine starts, until restore, wait for their turn when they
// are woken. Otherwise, on a busy machine, each request to librbd preempts the loop that has more to submit.
func inBatchMode() (restore func()) {
	runtime.LockOSThread()
	before, err := unix.SchedGetAttr(0, 0)
	if err != nil || before.Policy != unix.SCHED_NORMAL ||
		unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_BATCH, Nice: before.Nice}, 0) != nil {
		return runtime.UnlockOSThread
	}
	return func() {
		_ = unix.SchedSetAttr(0, &unix.SchedAttr{Nice: before.Nice}, 0) // it was allowed a moment ago
		runtime.UnlockOSThread()
	}
}

func (c *cluster) dial() error {
	defer inBatchMode()()
	if err := check(lib.create(&c.handle, c.user)); err != nil {
		return err
	}
	var path *byte // nil searches $CEPH_CONF and the usual places
	if c.config != "" {
		path = &append([]byte(c.config), 0)[0]
	}
	err := check(lib.readConfig(c.handle, path))
	if err != nil && (path != nil || os.Getenv("CEPH_ARGS") == "" || !errors.Is(err, unix.ENOENT)) {
		return fmt.Errorf("cannot read %s (%w): copy ceph.conf from the cluster, or name it in CEPH_CONF",
			cmp.Or(c.config, os.Getenv("CEPH_CONF"), "/etc/ceph/ceph.conf"), err)
	}
	if err := check(lib.readArguments(c.handle, nil)); err != nil {
		return fmt.Errorf("bad CEPH_ARGS: %w", err)
	}
	for option, value := range cacheOptions {
		if err := check(lib.setOption(c.handle, option, value)); err != nil {
			return fmt.Errorf("cannot set %s: %w", option, err)
		}
	}
	// Ceph's default of two threads spends a quarter of their time handing requests to each other.
	if threads, _ := readText(func(p []byte) int32 { return lib.getOption(c.handle, threadsOption, p, len(p)) }); threads == "2" {
		lib.setOption(c.handle, threadsOption, "1")
	}
	if err := check(lib.connect(c.handle)); err != nil {
		return fmt.Errorf("cannot join the cluster as client.%s (%w): check the monitors' addresses and that user's keyring, or name another user in %s",
			c.user, err, userVariable)
	}
	c.id, err = readText(func(p []byte) int32 { return lib.clusterID(c.handle, p, len(p)) })
	return err
}

func (c *cluster) release() {
	clustersMu.Lock()
	c.users--
	last := c.users == 0
	if last {
		delete(clusters, c.login)
	}
	clustersMu.Unlock()
	if last && c.handle != 0 {
		lib.shutDown(c.handle)
	}
}
