// Package control is the socket through which a server's owner asks it for its status or for a reload.
//
// Each server has a socket of its own in the folder "control" of its state folder. A connection carries
// one command word and a newline, and then one JSON reply.
package control

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/state"
)

const (
	folder = "control"
	suffix = ".sock"
	// timeout bounds one exchange.
	timeout = time.Minute
)

// Handlers maps each command to what answers it.
type Handlers map[string]func() (any, error)

type reply[T any] struct {
	Error  string `json:"error,omitempty"`
	Result T      `json:"result"`
}

// Listener is an open control socket.
type Listener struct {
	Path string

	socket   *net.UnixListener
	links    []string
	handlers Handlers
	closing  context.Context
	close    context.CancelFunc
	running  sync.WaitGroup
}

// Listen opens a new socket in a state folder, and answers on it until Close.
func Listen(dir state.Dir, handlers Handlers) (*Listener, error) {
	parent, err := filepath.Abs(dir.Path(folder))
	if err == nil {
		err = os.MkdirAll(parent, 0o700)
	}
	if err != nil {
		return nil, err
	}
	Find(dir) // removes what killed servers left
	l := &Listener{Path: filepath.Join(parent, fmt.Sprint(os.Getpid(), "-", rand.Text()[:8], suffix)), handlers: handlers}
	// It gets its name only once it is private and listens, so that nobody takes it for a dead one.
	draft := l.Path + ".new"
	if err := shorten(draft, func(address *net.UnixAddr) (err error) {
		l.socket, err = net.ListenUnix("unix", address)
		return err
	}); err != nil {
		return nil, err
	}
	l.socket.SetUnlinkOnClose(false)
	if err := errors.Join(os.Chmod(draft, 0o600), os.Rename(draft, l.Path)); err != nil {
		return nil, errors.Join(err, l.socket.Close(), os.RemoveAll(draft), os.RemoveAll(l.Path))
	}
	l.closing, l.close = context.WithCancel(context.Background())
	l.running.Go(l.acceptAll)
	return l, nil
}

// Advertise makes the socket findable in another state folder too, if that can be written.
func (l *Listener) Advertise(dir state.Dir) {
	link := filepath.Join(dir.Path(folder), filepath.Base(l.Path))
	if os.MkdirAll(filepath.Dir(link), 0o700) == nil && os.Symlink(l.Path, link) == nil {
		l.links = append(l.links, link)
	}
}

// Close removes the socket, and waits for the commands under way.
func (l *Listener) Close() {
	for _, path := range append(l.links, l.Path) {
		_ = os.Remove(path) // or else the next Find does
	}
	l.close()
	_ = l.socket.Close()
	l.running.Wait()
}

func (l *Listener) acceptAll() {
	for l.closing.Err() == nil {
		conn, err := l.socket.AcceptUnix()
		if err == nil {
			l.running.Go(func() { l.answer(conn) })
		} else if !errors.Is(err, net.ErrClosed) { // out of descriptors
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (l *Listener) answer(conn *net.UnixConn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	defer context.AfterFunc(l.closing, func() { _ = conn.SetDeadline(time.Now().Add(time.Second)) })()
	command, err := bufio.NewReader(io.LimitReader(conn, 256)).ReadString('\n')
	if err != nil {
		return
	}
	var r reply[any]
	switch handler := l.handlers[strings.TrimSpace(command)]; {
	case !isOwner(conn):
		err = errors.New("only root and the user who serves may use the control socket")
	case handler == nil:
		err = fmt.Errorf("this server does not know the command %q", strings.TrimSpace(command))
	default:
		r.Result, err = handler()
	}
	if err != nil {
		r = reply[any]{Error: err.Error()}
	}
	_ = json.NewEncoder(conn).Encode(r) // the asker has left
}

// isOwner holds even if someone has opened up the state folder.
func isOwner(conn *net.UnixConn) (owner bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
			owner = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
		})
	}
	return owner
}

// shorten calls use with an address for path that fits a socket's 108 bytes, however deep its folder is.
func shorten(path string, use func(*net.UnixAddr) error) error {
	parent, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer parent.Close()
	err = use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", parent.Fd(), filepath.Base(path))})
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return fmt.Errorf("%s: %w", path, errno)
	}
	return err
}

func dial(path string) (conn *net.UnixConn, err error) {
	err = shorten(path, func(address *net.UnixAddr) (err error) {
		conn, err = net.DialUnix("unix", nil, address)
		return err
	})
	return conn, err
}

// Find returns the sockets in a state folder on which a server listens. It removes those of dead ones.
func Find(dir state.Dir) (paths []string) {
	entries, _ := os.ReadDir(dir.Path(folder)) // no folder, no servers
	for _, entry := range entries {
		path := filepath.Join(dir.Path(folder), entry.Name())
		if !strings.HasSuffix(path, suffix) {
			continue
		}
		if conn, err := dial(path); err == nil {
			_ = conn.Close()
			paths = append(paths, path)
		} else if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
			_ = os.Remove(path)
		}
	}
	return paths
}

// Ask sends a command to the socket at path, and returns the result.
func Ask[T any](ctx context.Context, path, command string) (T, error) {
	var r reply[T]
	conn, err := dial(path)
	if err != nil {
		return r.Result, fmt.Errorf("cannot reach the server: %w", err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err = io.WriteString(conn, command+"\n"); err == nil {
		err = json.NewDecoder(conn).Decode(&r)
	}
	if err != nil {
		return r.Result, fmt.Errorf("the server did not answer: %w", cmp.Or(ctx.Err(), err))
	}
	if r.Error != "" {
		return r.Result, errors.New(r.Error)
	}
	return r.Result, nil
}
