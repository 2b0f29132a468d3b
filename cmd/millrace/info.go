package main

import (
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
)

func infoCommand() *cobra.Command {
	var asJSON bool
	c := &cobra.Command{
		Use:     "info URL",
		Short:   "Describe a volume, or list what a server offers",
		Example: "  millrace info nvme+rdma://127.0.0.1\n  millrace info nvme+tcp://127.0.0.1/disk --json",
		Args:    exactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			if u, err := url.Parse(args[0]); err == nil && strings.Trim(u.Path, "/") == "" {
				offers, err := newClient().List(c.Context(), args[0])
				if err != nil {
					return err
				}
				return printOffers(c.OutOrStdout(), u, offers, asJSON)
			}
			device, err := newClient().Open(c.Context(), args[0])
			if err != nil {
				return err
			}
			defer device.Close()
			return printInfo(c.OutOrStdout(), device.Info(), device.Paths(), asJSON)
		},
	}
	c.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return c
}

func printOffers(out io.Writer, server *url.URL, offers []millrace.Offer, asJSON bool) error {
	if asJSON {
		return printJSON(out, append([]millrace.Offer{}, offers...))
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, offer := range offers {
		location := url.URL{Scheme: server.Scheme, Host: server.Host, Path: "/" + strings.TrimPrefix(offer.Name, "/")}
		fmt.Fprintf(table, "%s\t%s\n", location.String(), printable(offer.FullName))
	}
	if len(offers) == 0 {
		fmt.Fprintln(table, "The server offers this host nothing.")
	}
	return table.Flush()
}

func printInfo(out io.Writer, info millrace.Info, paths []millrace.Path, asJSON bool) error {
	if asJSON {
		return printJSON(out, struct {
			millrace.Info
			Paths []millrace.Path `json:"paths"`
		}{info, paths})
	}
	limit := func(bytes int64) string {
		if bytes == 0 {
			return "no"
		}
		return "up to " + humanize.IBytes(uint64(bytes))
	}
	rows := [][2]any{
		{"name", info.Name}, {"id", info.ID}, {"model", info.Model}, {"serial", info.Serial},
		{"size", fmt.Sprintf("%s (%d bytes)", humanize.IBytes(uint64(info.Size)), info.Size)},
		{"block size", fmt.Sprintf("%d (physical %d)", info.BlockSize, info.PhysicalBlockSize)},
		{"read-only", info.ReadOnly}, {"transfers", limit(int64(info.MaxTransfer))}, {"discard", limit(info.MaxDiscard)},
		{"write zeroes", limit(info.MaxWriteZeroes)}, {"compare and write", limit(int64(info.MaxCompareAndWrite))},
		{"fabric", info.Fabric}, {"nr_io_queues", info.Queues}, {"nr_poll_queues", info.PollQueues},
	}
	if info.Extensible { // a file or folder has none of these
		rows = slices.DeleteFunc(rows, func(row [2]any) bool {
			return slices.Contains([]any{"block size", "discard", "write zeroes", "compare and write"}, row[0])
		})
	}
	for _, path := range paths {
		rows = append(rows, [2]any{"path", path.Address + map[bool]string{false: " (down)"}[path.Connected]})
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		if row[1] != "" {
			fmt.Fprintf(table, "%s\t%s\n", row[0], printable(fmt.Sprint(row[1])))
		}
	}
	return table.Flush()
}
