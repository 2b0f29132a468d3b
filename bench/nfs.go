package main

// packages: nfs-ganesha nfs-ganesha-vfs rpcbind

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace"
)

const touchedFiles = 1_000_000

// ourNFS serves both bindings on one port.
var ourNFS = &server{name: "Millrace", command: func(port int, dir string) ([]string, error) {
	return ourServer("nfs", filledFolder, "--no-root-squash", "--port", "nfs+rdma="+strconv.Itoa(port)).command(port, dir)
}}

// ganesha needs an rpcbind, so it gets one with a /run of its own.
var ganesha = &server{name: "NFS-Ganesha", command: func(port int, dir string) ([]string, error) {
	if _, err := exec.LookPath("ganesha.nfsd"); err != nil {
		return nil, fmt.Errorf("NFS-Ganesha %w", errAbsent)
	}
	share, err := filledFolder(dir)
	config := fmt.Sprintf(`NFS_CORE_PARAM { Protocols = 3; NFS_Port = %d; MNT_Port = %d; mount_path_pseudo = true;
			Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
		NFSV4 { Graceless = true; RecoveryRoot = %s; }
		EXPORT { Export_Id = 1; Path = %s; Pseudo = /disk; Protocols = 3; Access_Type = RW; Squash = None; SecType = sys; FSAL { Name = VFS; } }`,
		port, ganeshaMountPort, dir, share)
	return []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs run /run && mkdir /run/rpcbind && { rpcbind -f & sleep 0.5; } &&
		exec ganesha.nfsd -F -f "$0/config" -L STDERR -p "$0/pid"`, dir}, errors.Join(err, os.WriteFile(filepath.Join(dir, "config"), []byte(config), 0o600))
}}

const ganeshaMountPort = 13999

func filledFolder(dir string) (string, error) {
	share := filepath.Join(dir, "share")
	if err := os.Mkdir(share, 0o700); err != nil {
		return "", err
	}
	_, err := filledFile(share)
	return share, err
}

func init() {
	tcp, rdma := target{ourNFS, "nfs://%s/disk/disk.img"}, target{ourNFS, "nfs+rdma://%s/disk/disk.img"}
	theirs := target{ganesha, fmt.Sprint(tcp.format, "?mountport=", ganeshaMountPort)}
	for _, c := range []struct {
		name, title string
		goal        float64
		work
	}{
		{"read", "4 KiB reads, depth 128", 5, deepReads}, {"write", "4 KiB writes, depth 128", 5, deepWrites},
		{"large-read", "128 KiB reads, depth 8", 2, largeReads},
	} {
		register(
			comparison{name: "nfs/" + c.name, title: "file in tmpfs, " + c.title, unit: perSecond, goal: c.goal,
				noisy: c.work == largeReads, ours: tcp.under(c.work), peers: []contender{theirs.under(c.work)}},
			comparison{name: "nfs-rdma/" + c.name, title: "software provider, " + c.title, unit: perSecond, goal: 0.9,
				ours: rdma.under(c.work), peers: []contender{tcp.under(c.work).called("our NFS/TCP")}},
		)
	}
	onDisk := func(string) (string, error) { return filledFolder(temporary("/var/tmp")) }
	fileInIt := func(dir string) (string, error) {
		share, err := onDisk(dir)
		return filepath.Join(share, "disk.img"), err
	}
	folder, file := target{ourServer("nfs", onDisk, "--no-root-squash"), tcp.format}, target{ourServer("nvme", fileInIt), ourNVMeTCP.format}
	for name, w := range map[string]work{"read": deepReads, "write": deepWrites} {
		register(comparison{name: "parity-disk/nfs-" + name, title: "file on disk, cached 4 KiB " + name + "s, depth 128", unit: perSecond, goal: parityGoal,
			order: 1, ours: folder.under(w), peers: []contender{file.under(w).called("our NVMe/TCP")}})
	}
	for _, callers := range []int{1, 16} {
		register(comparison{name: fmt.Sprint("nfs/metadata-", callers), title: fmt.Sprintf("create, stat and remove in tmpfs, %d at once", callers),
			unit: perSecond, goal: 2, ours: churn(tcp, callers), peers: []contender{churn(theirs, callers)}})
	}
	register(comparison{name: "nfs/memory", title: "server memory after listing a million files", unit: residentMiB, lower: true,
		ours: afterListing(tcp), peers: []contender{afterListing(theirs)}})
}

// inFolder runs f on the folder of a target's file.
func inFolder(t target, option string, f func(*millrace.FS) (figures, error)) (figures, error) {
	folder, err := millrace.OpenFS(context.Background(), withOption(strings.Replace(t.url(), "/disk.img", "", 1), option))
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return f(folder)
}

func churn(t target, callers int) contender {
	return contender{t.name, func() (figures, error) {
		return t.use(func() (figures, error) {
			return inFolder(t, "nr_poll_queues=1", func(folder *millrace.FS) (figures, error) {
				var cycles atomic.Int64
				var group sync.WaitGroup
				failures, start := make([]error, callers), time.Now()
				for i := range callers {
					group.Go(func() {
						for time.Since(start) < *duration && failures[i] == nil {
							failures[i] = createStatRemove(folder, fmt.Sprint("file-", cycles.Add(1)))
						}
					})
				}
				group.Wait()
				return figures{perSecond: float64(cycles.Load()) / time.Since(start).Seconds()}, errors.Join(failures...)
			})
		})
	}}
}

func createStatRemove(folder *millrace.FS, name string) error {
	file, err := folder.Create(name, 0o644)
	if err == nil {
		_, err = file.Stat()
	}
	if err != nil {
		return err
	}
	return folder.Remove(name)
}

// afterListing measures a fresh server once: the figure does not drift, and a million files take a while.
func afterListing(t target) contender {
	return contender{t.name, sync.OnceValues(func() (figures, error) {
		return t.useFresh(func() (figures, error) {
			return inFolder(t, "nr_io_queues=1", func(folder *millrace.FS) (figures, error) {
				const perFolder = 10_000
				for i := range touchedFiles / perFolder {
					if err := fillAndList(folder, filepath.Join(t.dir, "share"), strconv.Itoa(i), perFolder); err != nil {
						return nil, err
					}
				}
				return figures{residentMiB: t.residentKiB() / 1024}, nil
			})
		})
	})}
}

func fillAndList(folder *millrace.FS, share, name string, count int) error {
	err := folder.Mkdir(name, 0o700)
	for i := 0; i < count && err == nil; i++ {
		err = unix.Mknod(filepath.Join(share, name, strconv.Itoa(i)), unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return err
	}
	entries, err := fs.ReadDir(folder, name)
	if err == nil && len(entries) != count {
		err = fmt.Errorf("%d of %d files are listed", len(entries), count)
	}
	return err
}
