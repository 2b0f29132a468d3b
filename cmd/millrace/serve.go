package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
)

func init() { commands = append(commands, serveCommand) }

// shutdownTimeout bounds the wait for I/O and flushes at the end.
const shutdownTimeout = 30 * time.Second

func serveCommand() *cobra.Command {
	config := millrace.Config{Engine: millrace.Engine{Spin: true}}
	var defaults millrace.Volume
	var command string
	c := &cobra.Command{
		Use:   "serve [VOLUME...]",
		Short: "Serve files, block devices, folders or memory",
		Long: "Serve volumes. A VOLUME is [NAME=] and then a file, a block device, a folder, mem:SIZE or null:SIZE.\n" +
			"Without --allow, only root and this user are served, over loopback.",
		Example: "  millrace serve disk.img\n  millrace serve db=/dev/zvol/tank/db --listen eth1 --allow 10.0.0.0/24",
		RunE: func(c *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("nothing to serve: name a file, a block device, a folder or mem:SIZE")
			}
			for _, arg := range args {
				v := millrace.ParseVolume(arg)
				v.ReadOnly, v.BlockSize, v.Direct = defaults.ReadOnly, defaults.BlockSize, defaults.Direct
				v.NoRootSquash = defaults.NoRootSquash
				config.Volumes = append(config.Volumes, v)
			}
			return serve(c.Context(), c.OutOrStdout(), config, command)
		},
	}
	f := c.Flags()
	f.StringSliceVar(&config.Listen, "listen", nil, "an IP `address`, a wildcard or an interface (default 127.0.0.1)")
	f.StringSliceVar(&config.Allow, "allow", nil, "`who` may connect: an address, a CIDR, a host NQN, an initiator IQN, or any")
	f.StringSliceVar(&config.Protocols, "protocols", nil, "a `list` of protocols (default: all that fit the volumes)")
	f.StringToIntVar(&config.Ports, "port", nil, "another port, as `PROTOCOL=N`")
	f.BoolVar(&defaults.ReadOnly, "read-only", false, "refuse writes")
	f.BoolVar(&defaults.NoRootSquash, "no-root-squash", false, "let root on an NFS host act as root, rather than as nobody")
	f.Var(sizeFlag{&defaults.BlockSize}, "block-size", "the logical block size (default: the device's, or 512)")
	f.BoolVar(&defaults.Direct, "direct", false, "bypass the page cache for files")
	f.StringVar(&config.Fabric, "fabric", "auto", "what carries RDMA: auto, hardware or software")
	f.IntVar(&config.Engine.Vectors, "vectors", 0, "the number of event loops (default: one per core)")
	f.StringVar(&config.Name, "name", "", "the `server`'s name in NQNs and IQNs (default: chosen once and kept)")
	f.StringVar(&config.StateDir, "state-dir", "", "the `folder` for the server's name and reservations")
	f.StringVar(&command, "run", "", "serve only while this shell `command` runs, and exit with its status")
	return c
}

func serve(ctx context.Context, out io.Writer, config millrace.Config, command string) error {
	config.Logger = newLogger()
	if config.Engine.Vectors == 0 {
		config.Engine.Vectors = min(runtime.NumCPU(), runtime.GOMAXPROCS(0))
	}
	if os.Getenv("GOMAXPROCS") == "" { // spinning vectors must leave room for workers and timers
		runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), min(config.Engine.Vectors, runtime.NumCPU())+2))
	}
	server, err := millrace.Serve(ctx, config)
	if err != nil {
		return err
	}
	printEndpoints(out, server.Endpoints())
	if command != "" {
		err = runWhileServing(ctx, command)
	} else {
		<-ctx.Done()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if closeErr := server.Close(ctx); closeErr != nil {
		return closeErr
	}
	return err
}

func printEndpoints(out io.Writer, endpoints []millrace.Endpoint) {
	carriers := map[string]string{
		"tcp": "TCP", "software": "software RDMA (iWARP)", "hardware": "RDMA card", "hardware+software": "RDMA card, and software RDMA (iWARP)",
	}
	for _, e := range endpoints {
		fmt.Fprintf(out, "%s  on %s\n", e.URL, carriers[e.Fabric])
		if e.Connect != "" {
			fmt.Fprintf(out, "    %s\n", e.Connect)
		}
	}
}
