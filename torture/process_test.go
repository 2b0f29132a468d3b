package torture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// childVariable makes this program a server, and holds its orders.
const childVariable = "MILLRACE_TORTURE_CHILD"

// orders describes a server in a process of its own. It has a file for each scheme.
type orders struct {
	Dir     string
	Schemes []string
	Ports   map[string]int
	Cramped bool // each file is on a file system with room for a third of it

	BufferLimit int
}

// serveAsChild prints its URLs by scheme, and serves until its input ends.
func serveAsChild(text string) {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	var o orders
	must(json.Unmarshal([]byte(text), &o))
	config := configFor()
	config.Name, config.StateDir, config.Ports, config.Engine.Vectors = "child", o.Dir, o.Ports, 2
	config.Engine.BufferLimit = o.BufferLimit
	for i, scheme := range o.Schemes {
		dir := filepath.Join(o.Dir, scheme)
		if os.Mkdir(dir, 0o700) == nil {
			if o.Cramped {
				must(unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", diskSize/3)))
			}
			_, err := createFile(dir)
			must(err)
		}
		config.Volumes = append(config.Volumes, fileVolume(scheme, strconv.Itoa(i), filepath.Join(dir, fileName)))
	}
	server, err := millrace.Serve(context.Background(), config)
	must(err)
	urls := map[string]string{}
	for i, scheme := range o.Schemes {
		if urls[scheme] = urlOf(server, scheme, strconv.Itoa(i)); !strings.Contains(urls[scheme], "://") {
			log.Fatal("the port of ", scheme, " is taken")
		}
	}
	must(json.NewEncoder(os.Stdout).Encode(urls))
	_, _ = io.Copy(io.Discard, os.Stdin) // any end is the end
	os.Exit(0)
}

type child struct {
	orders
	urls    map[string]string
	process *exec.Cmd
}

func newChild(t *testing.T, schemes []string) *child {
	c := &child{Dir: t.TempDir(), Schemes: schemes, Ports: testbed.FreePorts()}
	t.Cleanup(c.kill)
	return c
}

// start also starts it again, on the same ports.
func (c *child) start(t *testing.T) error {
	text, err := json.Marshal(c.orders)
	testbed.Must(t, err)
	process := exec.Command("/proc/self/exe")
	process.Env, process.Stderr = append(os.Environ(), childVariable+"="+string(text)), t.Output()
	if c.Cramped {
		process.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		}
	}
	_, err = process.StdinPipe() // so that it ends with this process
	testbed.Must(t, err)
	output, err := process.StdoutPipe()
	testbed.Must(t, err)
	if err := process.Start(); err != nil {
		return err
	}
	c.process, c.Ports = process, map[string]int{}
	if err = json.NewDecoder(output).Decode(&c.urls); err != nil {
		c.kill()
	}
	for scheme, text := range c.urls {
		u, err := url.Parse(text)
		testbed.Must(t, err)
		c.Ports[scheme], err = strconv.Atoi(u.Port())
		testbed.Must(t, err)
	}
	return err
}

func (c *child) kill() {
	if c.process != nil {
		_, _ = c.process.Process.Kill(), c.process.Wait()
		c.process = nil
	}
}

func TestKillingTheServerLosesNoAcknowledgedWrite(t *testing.T) {
	schemes := allSchemes(t)
	leaveNothing(t)
	server := newChild(t, schemes)
	testbed.Must(t, server.start(t))
	var enough atomic.Bool
	var running sync.WaitGroup
	defer running.Wait()
	defer enough.Store(true)
	batches := make([]atomic.Int64, len(schemes))
	for i, scheme := range schemes {
		h := newHost().connect(t, server.urls[scheme], modes[(i+int(*seed%2))%2])
		h.excuses = unknownOutcome
		running.Go(func() {
			var err error
			for ; err == nil && !enough.Load(); batches[i].Add(1) {
				if err = h.play(1); err == nil && batches[i].Load()%16 == 0 {
					err = h.audit()
				}
			}
			if err == nil {
				err = h.settle()
			}
			if err != nil {
				t.Errorf("%s: %v", scheme, err)
			}
		})
	}
	random, kills := randomFor(t.Name()), amount(5, 1000)
	for kill := 0; kill < kills && !t.Failed(); kill++ {
		// Most kills find every host at work, and the rest find some still reconnecting.
		for i := 0; i < len(schemes) && kill%4 != 3; i++ {
			before := batches[i].Load()
			testbed.Eventually(t, schemes[i]+" works", func() bool { return batches[i].Load() > before || t.Failed() })
		}
		time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
		server.kill()
		testbed.Eventually(t, "the server has its ports and files again", func() bool { return server.start(t) == nil })
	}
	t.Logf("%d kills under %d hosts", kills, len(schemes))
}

func TestAFullDiskFailsWritesAndLosesNothing(t *testing.T) {
	schemes := allSchemes(t)
	server := newChild(t, schemes)
	server.Cramped = true
	if err := server.start(t); err != nil && !*long {
		t.Skipf("this system allows no mount in a user namespace: %v", err)
	} else {
		testbed.Must(t, err)
	}
	for _, scheme := range schemes {
		t.Run(scheme, func(t *testing.T) {
			address := server.urls[scheme]
			if isNFS(scheme) {
				address += "?uid=0&gid=0" // what this user is in the server's namespace
			}
			h := newHost().connect(t, address, modes[0])
			h.excuses = func(r *millrace.Request) bool { return r.Op != millrace.Read && errors.Is(r.Err, millrace.ErrNoSpace) }
			for batches := 0; batches < amount(60, 2000) || h.excused == 0 && batches < 2000; batches++ {
				testbed.Must(t, h.play(1))
			}
			if testbed.Must(t, h.audit()); h.excused == 0 {
				t.Error("the disk never filled")
			}
		})
	}
}
