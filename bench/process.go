package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

const startTimeout = time.Minute

var (
	running  []*server
	lastPort = 14000
	// scratch is a folder in RAM that is removed at the end.
	scratch = sync.OnceValue(func() string { return temporary("/dev/shm") })
	folders []string
)

func temporary(parent string) string {
	dir, err := os.MkdirTemp(parent, "millrace-bench-")
	if err != nil {
		panic(err)
	}
	folders = append(folders, dir)
	return dir
}

func cleanUp() {
	for len(running) > 0 {
		running[0].stop()
	}
	for _, dir := range folders {
		_ = os.RemoveAll(dir) // only scratch files
	}
}

// server is a process on the servers' core. It starts at its first use, and is frozen between uses, so that
// one that spins takes nothing from the next.
type server struct {
	name string
	// command returns the program and its arguments, for a free port. It may write files in dir.
	command func(port int, dir string) ([]string, error)
	// prepare, if not nil, runs once the port answers.
	prepare func(*server) error
	cores   string // default: the first

	port    int
	dir     string
	process *exec.Cmd
	input   io.Writer
}

// use runs f while the server does.
func (s *server) use(f func() (figures, error)) (figures, error) {
	if s.process == nil {
		if err := s.start(); err != nil {
			return nil, err
		}
	}
	s.signal(syscall.SIGCONT)
	defer s.signal(syscall.SIGSTOP)
	return f()
}

// useFresh is use with a process that serves nothing else.
func (s *server) useFresh(f func() (figures, error)) (figures, error) {
	s.stop()
	defer s.stop()
	return s.use(f)
}

func (s *server) signal(signal syscall.Signal) {
	if s.process != nil {
		_ = syscall.Kill(-s.process.Process.Pid, signal) // one that has died fails its next use
	}
}

func (s *server) hostPort() string { return net.JoinHostPort(*address, strconv.Itoa(s.port)) }

func (s *server) start() (err error) {
	lastPort += 10 // room for a server with several ports
	s.port, s.dir = lastPort, filepath.Join(scratch(), strconv.Itoa(lastPort))
	if err := os.Mkdir(s.dir, 0o700); err != nil {
		return err
	}
	argv, err := s.command(s.port, s.dir)
	if err != nil {
		return err
	}
	if _, err := exec.LookPath(argv[0]); err != nil {
		return fmt.Errorf("%s %w", argv[0], errAbsent)
	}
	output, err := os.Create(filepath.Join(s.dir, "output"))
	if err != nil {
		return err
	}
	defer output.Close()
	process := exec.Command("taskset", append([]string{"-c", cmp.Or(s.cores, "0")}, argv...)...)
	process.Stdout, process.Stderr, process.SysProcAttr = output, output, &syscall.SysProcAttr{Setpgid: true}
	if s.input, err = process.StdinPipe(); err != nil {
		return err
	}
	if err := process.Start(); err != nil {
		return err
	}
	s.process, running = process, append(running, s)
	if err = s.awaitPort(); err == nil && s.prepare != nil {
		err = s.prepare(s)
	}
	if err != nil {
		err = fmt.Errorf("%w: %s", err, s.output())
		s.stop()
	}
	return err
}

func (s *server) output() []byte {
	text, _ := os.ReadFile(filepath.Join(s.dir, "output")) // empty will do
	return text
}

func (s *server) awaitPort() error {
	for deadline := time.Now().Add(startTimeout); ; time.Sleep(10 * time.Millisecond) {
		conn, err := net.Dial("tcp", s.hostPort())
		if err == nil {
			return conn.Close()
		}
		if time.Now().After(deadline) || s.stat()[0] == "Z" {
			return err
		}
	}
}

func (s *server) stop() {
	if s.process == nil {
		return
	}
	s.signal(syscall.SIGKILL)
	_ = s.process.Wait() // it was killed
	_ = os.RemoveAll(s.dir)
	s.process = nil
	for i, other := range running {
		if other == s {
			running = append(running[:i], running[i+1:]...)
			break
		}
	}
}

func (s *server) proc(name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", s.process.Process.Pid, name)) // a child stays until it is waited for
	return string(text)
}

// stat returns the fields of /proc/PID/stat that follow the name.
func (s *server) stat() []string {
	_, rest, _ := strings.Cut(s.proc("stat"), ") ")
	return strings.Fields(rest)
}

// cpu returns the time that all its threads have run.
func (s *server) cpu() (total time.Duration) {
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", s.process.Process.Pid))
	for _, thread := range threads {
		var ran time.Duration
		_, _ = fmt.Sscan(s.proc("task/"+thread.Name()+"/schedstat"), &ran) // zero for a thread that just ended
		total += ran
	}
	return total
}

// residentKiB returns the memory that it occupies.
func (s *server) residentKiB() float64 { return s.memoryKiB("Rss") }

func (s *server) memoryKiB(kind string) (kib float64) {
	_, rest, _ := strings.Cut(s.proc("smaps_rollup"), kind+":")
	_, _ = fmt.Sscan(rest, &kib) // zero is plain to see
	return kib
}

// execute runs a program on the client's core, and returns its output.
func execute(argv ...string) ([]byte, error) {
	if _, err := exec.LookPath(argv[0]); err != nil {
		return nil, fmt.Errorf("%s %w", argv[0], errAbsent)
	}
	output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", argv[0], err, bytes.TrimSpace(output))
	}
	return output, nil
}
