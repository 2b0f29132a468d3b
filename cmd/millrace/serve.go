package main

import (
	"errors"
	"runtime"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/configfile"
)

// cores is taken before serve raises GOMAXPROCS.
var cores = min(runtime.NumCPU(), runtime.GOMAXPROCS(0))

func serveCommand() *cobra.Command {
	var path, command string
	c := &cobra.Command{
		Use:   "serve [VOLUME...]",
		Short: "Serve files, block devices, folders or memory",
		Long: "Serve volumes. A VOLUME is [NAME=] and then a file, a block device, a folder, mem:SIZE, null:SIZE or rbd:POOL/IMAGE.\n" +
			"Without --allow, only root and this user are served, over loopback.\n" +
			"Flags replace the same settings in the --config file. SIGHUP reloads; SIGTERM drains, flushes and stops.",
		Example: "  millrace serve disk.img\n  millrace serve db=/dev/zvol/tank/db --listen eth1 --allow 10.0.0.0/24\n" +
			"  millrace serve --config /etc/millrace/millrace.toml",
		RunE: func(c *cobra.Command, args []string) error {
			if len(args) == 0 && path == "" {
				return errors.New("nothing to serve: name a file, a block device, a folder or mem:SIZE, or give --config")
			}
			if command == "" && c.Flags().Changed("run") {
				return errors.New("--run is empty: give a command, or leave it out to serve until stopped")
			}
			d := &daemon{path: path, flags: settingsOf(c.Flags(), args)}
			return d.serve(c.Context(), c.OutOrStdout(), command)
		},
	}
	f := c.Flags()
	f.StringVar(&path, "config", "", "a TOML `file` of settings and volumes")
	f.StringVar(&command, "run", "", "serve only while this shell `command` runs, and exit with its status")
	f.StringSlice("listen", nil, "an IP `address`, a wildcard or an interface (default 127.0.0.1)")
	f.StringSlice("allow", nil, "`who` may connect: an address, a CIDR, a host NQN, an initiator IQN, or any")
	f.StringSlice("protocols", nil, "a `list` of protocols (default: all that fit the volumes)")
	f.StringToInt64("port", nil, "another port, as `PROTOCOL=N`")
	f.Bool("read-only", false, "refuse writes")
	f.Bool("no-root-squash", false, "let root on an NFS host act as root, rather than as nobody")
	f.Var(sizeFlag{new(int)}, "block-size", "the logical block size (default: the device's, or 512)")
	f.Bool("direct", false, "bypass the page cache for files")
	f.String("fabric", "auto", "what carries RDMA: auto, hardware or software")
	f.Int("vectors", 0, "the number of event loops (default: one per core)")
	f.String("name", "", "the `server`'s name in NQNs and IQNs (default: chosen once and kept)")
	f.String("state-dir", "", "the `folder` for the server's name, reservations and control socket")
	f.String("metrics", "", "serve Prometheus metrics at this `address:port`")
	f.String("log-format", "text", "text or json")
	return c
}

// settingsOf writes the command line in the configuration file's terms.
func settingsOf(set *pflag.FlagSet, volumes []string) configfile.Flags {
	flags := configfile.Flags{Settings: configfile.Table{}, EveryVolume: configfile.Table{}}
	set.Visit(func(flag *pflag.Flag) {
		switch key := strings.ReplaceAll(flag.Name, "-", "_"); key {
		case "config", "run":
		case "read_only", "no_root_squash", "block_size", "direct":
			flags.EveryVolume[key] = valueOf(flag)
		case "vectors":
			flags.Settings["engine"] = configfile.Table{key: valueOf(flag)}
		case "port":
			ports, table := must(set.GetStringToInt64(key)), configfile.Table{}
			for name, port := range ports {
				table[name] = port
			}
			flags.Settings["ports"] = table
		default:
			flags.Settings[key] = valueOf(flag)
		}
	})
	var tables []any
	for _, text := range volumes {
		v := millrace.ParseVolume(text)
		table := configfile.Table{"source": v.Source}
		if v.Name != "" {
			table["name"] = v.Name
		}
		tables = append(tables, table)
	}
	flags.Settings["volume"] = tables
	return flags
}

func valueOf(flag *pflag.Flag) any {
	if slice, ok := flag.Value.(pflag.SliceValue); ok {
		var list []any
		for _, entry := range slice.GetSlice() {
			list = append(list, entry)
		}
		return list
	}
	switch text := flag.Value.String(); flag.Value.Type() {
	case "bool":
		return text == "true"
	case "int":
		return must(strconv.ParseInt(text, 10, 64))
	default:
		return text
	}
}

// must is for values that the flag package has already checked.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
