package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/nvmetcp"
)

const (
	microsEach = "µs each"
	perIdle    = "KiB each"
	rudePeers  = 2000
)

func init() {
	besieged := target{ourServer("nvme", inMemory), ourNVMeTCP.format}
	register(
		comparison{name: "scale/rude-peers", title: "4 KiB reads beside 1,000 silent connections and 1,000 that never read", unit: perSecond, also: []string{residentMiB}, goal: 0.5,
			ours: amongRudePeers(besieged, rudePeers), peers: []contender{amongRudePeers(besieged, 0).called("alone")}},
		comparison{name: "scale/volumes", title: "start-up, per volume, with 1,000", unit: microsEach, also: []string{perIdle}, lower: true, goal: 1,
			ours: startUp(1000), peers: []contender{startUp(100).called("with 100")}},
		comparison{name: "scale/reload", title: "millrace reload that adds a volume, per volume, with 1,000", unit: microsEach, also: []string{milliseconds}, lower: true, goal: 1,
			ours: reloading(1000), peers: []contender{reloading(100).called("with 100")}},
		comparison{name: "scale/connections", title: "connecting, per connection, with 1,000", unit: microsEach, also: []string{perIdle}, lower: true, goal: 1,
			ours: connecting(besieged, 1000), peers: []contender{connecting(besieged, 100).called("with 100")}},
	)
}

func startUp(volumes int) contender {
	s := &server{name: "Millrace", command: func(port int, dir string) ([]string, error) {
		argv, err := ourNVMe.command(port, dir)
		for i := range volumes - 1 {
			argv = append(argv, fmt.Sprint(i, "=mem:1G"))
		}
		return argv, err
	}}
	return contender{s.name, func() (figures, error) {
		start := time.Now()
		return s.useFresh(func() (figures, error) {
			return figures{microsEach: float64(time.Since(start).Microseconds()) / float64(volumes), perIdle: s.residentKiB() / float64(volumes)}, nil
		})
	}}
}

func reloading(volumes int) contender {
	added := 0
	configure := func(dir string) error {
		var text []byte
		for i := range volumes - 1 + added {
			text = fmt.Appendf(text, "[[volume]]\nname = 'v%d'\nsource = 'mem:1G'\n", i)
		}
		return os.WriteFile(filepath.Join(dir, "config.toml"), text, 0o600)
	}
	s := &server{name: "Millrace", command: func(port int, dir string) ([]string, error) {
		argv, err := ourNVMe.command(port, dir)
		return append(argv, "--config", filepath.Join(dir, "config.toml")), errors.Join(err, configure(dir))
	}}
	return contender{s.name, func() (figures, error) {
		return s.use(func() (figures, error) {
			added++
			if err := configure(s.dir); err != nil {
				return nil, err
			}
			start := time.Now()
			_, err := execute("millrace", "reload", "--state-dir", s.dir)
			took := time.Since(start).Seconds()
			return figures{microsEach: took * 1e6 / float64(volumes), milliseconds: took * 1e3}, err
		})
	}}
}

func connecting(t target, connections int) contender {
	return contender{t.name, func() (figures, error) {
		return t.useFresh(func() (figures, error) {
			start, before := time.Now(), t.residentKiB()
			device, err := openAndTouch(t.url(), connections)
			if err != nil {
				return nil, err
			}
			defer device.Close()
			return figures{microsEach: float64(time.Since(start).Microseconds()) / float64(connections), perIdle: (t.residentKiB() - before) / float64(connections)}, nil
		})
	}}
}

func amongRudePeers(t target, count int) contender {
	return contender{t.name, func() (figures, error) {
		return t.useFresh(func() (figures, error) {
			delete(filled, t.url())
			if err := fill(t.url()); err != nil {
				return nil, err
			}
			crowd := rudeCrowd{address: t.hostPort()}
			defer crowd.leave()
			if err := crowd.gather(count); err != nil {
				return nil, err
			}
			f, err := deepReads.drive(t.url())
			if err == nil {
				f[residentMiB] = t.residentKiB() / 1024
			}
			return f, err
		})
	}}
}

// rudeCrowd is connections that say nothing, and NVMe/TCP queues that ask for 16 MiB each and read none of it.
type rudeCrowd struct {
	address string
	conns   []*net.TCPConn
}

func (c *rudeCrowd) leave() {
	for _, conn := range c.conns {
		_, _ = conn.SetLinger(0), conn.Close()
	}
}

func (c *rudeCrowd) dial() (*net.TCPConn, error) {
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.address)))
	if err == nil {
		c.conns = append(c.conns, conn)
	}
	return conn, err
}

func capsule(command nvme.Command, data []byte) []byte {
	p := []byte{nvmetcp.CapsuleCmd, 0, 72, 0, byte(72 + len(data)), byte((72 + len(data)) >> 8), 0, 0}
	if len(data) > 0 {
		p[3] = 72
		command.SetSGL(nvme.SGL{Type: nvme.SGLInCapsule, Length: uint32(len(data))})
	}
	return append(append(p, command[:]...), data...)
}

// exchange sends PDUs, and returns the completion that ends a reply of the given size.
func exchange(conn *net.TCPConn, request []byte, replySize int) (uint64, error) {
	reply := make([]byte, replySize)
	if _, err := conn.Write(request); err != nil {
		return 0, err
	}
	if _, err := io.ReadFull(conn, reply); err != nil {
		return 0, err
	}
	completion := nvme.DecodeCompletion(reply[replySize-nvme.CompletionSize:])
	if completion.Status != nvme.Success {
		return 0, completion.Status
	}
	return completion.Result, nil
}

func (c *rudeCrowd) connect(controller, queue uint16) (*net.TCPConn, uint16, error) {
	conn, err := c.dial()
	if err != nil {
		return nil, 0, err
	}
	hello, data, command := make([]byte, 128), nvme.ConnectData{Controller: controller}, nvme.NewCommand(nvme.OpFabrics, nvme.FabricsConnect)
	hello[2], hello[4] = 128, 128
	copy(data.Subsystem[:], ourNQN)
	copy(data.Host[:], "nqn.2027-01.example:rude")
	command.SetQword(10, uint64(queue)<<16|127<<32)
	result, err := exchange(conn, append(hello, capsule(command, nvme.Marshal(&data))...), len(hello)+24)
	return conn, uint16(result), err
}

func (c *rudeCrowd) gather(count int) error {
	admin, controller, err := c.connect(nvme.AnyController, 0)
	if err != nil {
		return err
	}
	enable, read := nvme.NewCommand(nvme.OpFabrics, nvme.FabricsPropertySet), nvme.NewCommand(nvme.OpRead, 1)
	enable.SetQword(11, nvme.PropertyConfiguration|(nvme.ConfigEnable|nvme.ConfigEntrySizes)<<32)
	read.SetBlocks(0, 256, 0)
	read.SetSGL(nvme.SGL{Type: nvme.SGLTransport, Length: 128 << 10})
	_, err = exchange(admin, capsule(enable, nil), 24)
	for queue := uint16(1); int(queue) <= count/2 && err == nil; queue++ {
		var conn *net.TCPConn
		if conn, _, err = c.connect(controller, queue); err == nil {
			_, err = conn.Write(bytes.Repeat(capsule(read, nil), 127))
		}
	}
	for i := 0; i < count/2 && err == nil; i++ { // last, since the server allows them ten seconds
		_, err = c.dial()
	}
	return err
}
