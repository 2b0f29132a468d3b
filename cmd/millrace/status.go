package main

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
)

func statusCommand() *cobra.Command {
	c := &cobra.Command{Use: "status", Short: "Show a running server's volumes, hosts and vectors", Args: exactArgs(0)}
	which, asJSON := addSelector(c), c.Flags().Bool("json", false, "print JSON")
	c.RunE = func(c *cobra.Command, _ []string) error {
		r, err := which.ask[report](c.Context(), "status")
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(c.OutOrStdout(), r)
		}
		printStatus(c.OutOrStdout(), &r)
		return nil
	}
	return c
}

func printStatus(out io.Writer, r *report) {
	totals := func(c millrace.Counters) []string {
		return []string{humanize.Comma(int64(c.Reads)), humanize.Comma(int64(c.Writes)), humanize.IBytes(c.ReadBytes), humanize.IBytes(c.WrittenBytes), humanize.Comma(int64(c.Errors))}
	}
	volumes := newTable("VOLUME", "SOURCE", ">SIZE", ">READS", ">WRITES", ">READ", ">WRITTEN", ">ERRORS")
	hosts := newTable("HOST", "NAME", "VOLUME", "PROTOCOL", ">CONNS", ">READS", ">WRITES", ">READ", ">WRITTEN", ">ERRORS")
	for _, v := range r.Volumes {
		if v.Folder != "" {
			volumes.add(append([]string{v.Name, v.Folder, "-"}, totals(v.Counters)...)...)
		}
		for _, d := range v.Disks {
			row := []string{v.Name, d.Source, humanize.IBytes(uint64(d.Size))}
			if d.ReadOnly {
				row[1] += " (read-only)"
			}
			if d.LUN == 0 {
				row = append(row, totals(v.Counters)...)
			} else {
				row[0] = "  LUN " + strconv.Itoa(d.LUN)
			}
			volumes.add(row...)
		}
		for _, h := range v.Hosts {
			hosts.add(append([]string{h.Address.String(), cmp.Or(h.Name, "-"), v.Name, h.Protocol, strconv.Itoa(h.Connections)}, totals(h.Counters)...)...)
		}
	}
	lines := append(heading(r), volumes.lines(0, 0)...)
	lines = append(lines, hosts.lines(0, 0)...)
	lines = append(lines, vectorTable(&report{}, r).lines(0, 0)...)
	fmt.Fprintln(out, strings.Join(lines, "\n"))
	if len(r.Endpoints) > 0 {
		fmt.Fprintln(out)
		printEndpoints(out, r.Endpoints)
	}
}

func heading(r *report) []string {
	lines := []string{fmt.Sprintf("millrace %s, pid %d, up %s", printable(r.Name), r.Process.PID, r.Uptime.Round(time.Second))}
	for _, gap := range r.Gaps {
		lines = append(lines, printable(fmt.Sprintf("MISSING %s%s: %s", gap.Volume, gap.Address, gap.Cause)))
	}
	return lines
}

// vectorTable has the rates between two reports.
func vectorTable(before, now *report) *table {
	seconds := (now.Uptime - before.Uptime).Seconds()
	t := newTable("VECTOR", ">CONNS", ">WAKEUPS/s", ">CQES/s", ">BATCH", ">CQS", ">CQ RESERVED", ">SRQ", ">BUFFERS")
	for i, v := range now.Vectors {
		var old millrace.VectorStats
		if i < len(before.Vectors) {
			old = before.Vectors[i]
		}
		completions, batch := float64(v.Completions-old.Completions), "-"
		if polls := v.Polls - old.Polls; polls > 0 {
			batch = fmt.Sprintf("%.1f", completions/float64(polls))
		}
		t.add(strconv.Itoa(i), strconv.Itoa(v.Connections), short(float64(v.Wakeups-old.Wakeups)/seconds), short(completions/seconds), batch,
			strconv.Itoa(v.CQs), fmt.Sprintf("%d/%d", v.CQReserved, v.CQEntries), strconv.Itoa(v.SRQEntries), humanize.IBytes(uint64(v.BufferBytes)))
	}
	return t
}

// short writes a rate in at most six characters.
func short(n float64) string {
	switch {
	case n < 1e4:
		return fmt.Sprintf("%.0f", n)
	case n < 1e6:
		return fmt.Sprintf("%.1fk", n/1e3)
	}
	return fmt.Sprintf("%.2fM", n/1e6)
}
