// Package doctor checks what a machine offers Millrace, and says what to change.
package doctor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/spelling"
	"github.com/millrace-storage/millrace/internal/ublk"
	"github.com/millrace-storage/millrace/internal/uring"
)

// Verdict says how much a finding matters.
type Verdict string

// The verdicts.
const (
	OK Verdict = "ok"
	// Note is something that is absent, and that not everyone needs.
	Note Verdict = "note"
	// Problem is something that will get in the way of serving.
	Problem Verdict = "problem"
)

// Finding is the result of one check.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Remedy  string  `json:"remedy,omitempty"`
}

// Below these, a few hosts with a queue per core are enough to reach the limit.
const (
	enoughLockedMemory = 1 << 30
	enoughDescriptors  = 16384
)

// Machine checks everything that does not depend on a configuration.
func Machine() []Finding {
	findings, present := cards("/sys/class/infiniband")
	return append(findings, rdmaCore(present), lockedMemory(limit(unix.RLIMIT_MEMLOCK), os.Geteuid() == 0, present),
		descriptors(limit(unix.RLIMIT_NOFILE)), ioUring(), blockDevices())
}

func limit(resource int) uint64 {
	var l unix.Rlimit
	_ = unix.Getrlimit(resource, &l) // fails only for an unknown resource
	return l.Cur
}

// cards reports each port of each device in sysfs.
func cards(class string) (findings []Finding, present bool) {
	ports, _ := filepath.Glob(filepath.Join(class, "*", "ports", "*")) // the pattern is valid
	for _, port := range ports {
		read := func(name string) string {
			text, _ := os.ReadFile(filepath.Join(port, name)) // not every driver has every file
			return strings.TrimSpace(string(text))
		}
		_, state, _ := strings.Cut(read("state"), ": ")
		f := Finding{Check: "card", Verdict: OK, Detail: fmt.Sprintf("%s port %s: %s, %s, %s",
			filepath.Base(filepath.Dir(filepath.Dir(port))), filepath.Base(port), read("link_layer"), read("rate"), state)}
		if device := read("gid_attrs/ndevs/0"); device != "" {
			f.Detail += ", on " + device
		}
		if state != "ACTIVE" {
			f.Verdict, f.Remedy = Note, "to use it, check the cable, bring its interface up, and on InfiniBand run a subnet manager"
		}
		findings = append(findings, f)
	}
	if len(ports) == 0 {
		findings = append(findings, Finding{"card", Note, "none: RDMA runs in software, as iWARP, which RoCE and InfiniBand cards cannot reach",
			"if there is one, load its RDMA driver, such as mlx5_ib"})
	}
	return findings, len(ports) > 0
}

func rdmaCore(needed bool) Finding {
	if !needed {
		return Finding{"rdma-core", OK, "not needed without a card", ""}
	}
	cards, err := engine.LoadCards()
	if err != nil {
		return Finding{"rdma-core", Problem, err.Error(), "on Debian: apt install rdma-core ibverbs-providers librdmacm1; modprobe rdma_ucm"}
	}
	var owned []string
	all, _ := net.InterfaceAddrs() // then none is owned
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() && cards.Owns(p.Addr()) {
			owned = append(owned, p.Addr().String())
		}
	}
	if len(owned) == 0 {
		return Finding{"rdma-core", Problem, "it loads, but no card answers for any address of this machine",
			"give the card's interface an IP address, and install its user-space driver (ibverbs-providers)"}
	}
	return Finding{"rdma-core", OK, "cards serve " + strings.Join(owned, ", "), ""}
}

func lockedMemory(limit uint64, root, needed bool) Finding {
	f := Finding{Check: "locked memory", Verdict: OK, Detail: "the limit is " + humanize.IBytes(limit)}
	switch {
	case limit == unix.RLIM_INFINITY:
		f.Detail = "unlimited"
	case root:
		f.Detail += ", which does not bind root"
	case !needed:
		f.Detail += ", which matters only with a card"
	case limit < enoughLockedMemory:
		f.Verdict, f.Detail = Problem, f.Detail+", and every buffer that a card uses counts against it"
		f.Remedy = "raise memlock in /etc/security/limits.conf, or set LimitMEMLOCK=infinity in a systemd unit"
	}
	return f
}

func descriptors(limit uint64) Finding {
	f := Finding{Check: "open files", Verdict: OK, Detail: fmt.Sprint("the limit is ", limit)}
	if limit < enoughDescriptors {
		f.Verdict, f.Detail = Note, f.Detail+", and each TCP or software RDMA connection takes one"
		f.Remedy = "for many hosts, raise nofile in /etc/security/limits.conf, or LimitNOFILE in a systemd unit"
	}
	return f
}

func ioUring() Finding {
	ring, err := uring.New(nil, 1, false)
	if err != nil {
		return Finding{"io_uring", Note, fmt.Sprintf("%v; file I/O goes through worker threads", err),
			"set the sysctl kernel.io_uring_disabled to 0, and allow io_uring in a container's seccomp profile"}
	}
	ring.Close()
	return Finding{"io_uring", OK, "available", ""}
}

func blockDevices() Finding {
	control, err := ublk.Open()
	if err != nil {
		return Finding{"ublk", Note, "only millrace map needs it", err.Error()}
	}
	control.Close()
	return Finding{"ublk", OK, "available", ""}
}

// Port checks that a protocol's TCP port can be opened on an address. It connects to nothing.
func Port(protocol string, address netip.AddrPort) Finding {
	f := Finding{Check: "port", Verdict: OK, Detail: fmt.Sprintf("%s (%s) is free", address, protocol)}
	listener, err := net.Listen("tcp", address.String())
	if err == nil {
		_ = listener.Close()
		return f
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		err = errno
	}
	f.Verdict, f.Detail = Problem, fmt.Sprintf("%s (%s): %v", address, protocol, err)
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		f.Remedy = fmt.Sprintf("see what holds it with ss -ltnp sport = %d, or choose another with --port %s=N", address.Port(), protocol)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		f.Remedy = "listen on an address of this machine"
	default:
		f.Remedy = fmt.Sprintf("choose a port above 1023 with --port %s=N", protocol)
	}
	return f
}

// Source checks that this user may use a file, device or folder. It opens nothing, since a server may have it.
func Source(path string, readOnly bool) Finding {
	mode := uint32(unix.R_OK | unix.W_OK)
	if readOnly {
		mode = unix.R_OK
	}
	switch err := unix.Access(spelling.Existing(path), mode); {
	case errors.Is(err, unix.ENOENT):
		return Finding{"source", Problem, fmt.Sprintf("%s: %v", path, err), "check the name, or create it"}
	case err != nil:
		return Finding{"source", Problem, fmt.Sprintf("%s: %v", path, err), "give the user who serves access, or set read_only"}
	}
	return Finding{"source", OK, path, ""}
}
