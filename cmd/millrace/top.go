package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"
	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/control"
)

func topCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "top",
		Short: "Watch a running server's rates, by volume, host and vector",
		Long:  "Watch a running server, with the busiest first. Press q to leave. Without a terminal, print one interval.",
		Args:  exactArgs(0),
	}
	which, interval := addSelector(c), c.Flags().Duration("interval", time.Second, "the time between updates")
	c.RunE = func(c *cobra.Command, _ []string) error {
		if *interval < 100*time.Millisecond {
			return errors.New("--interval must be at least 100ms")
		}
		path, err := which.find(c.Context())
		if err != nil {
			return err
		}
		m := &top{ctx: c.Context(), path: path, interval: *interval}
		if m.Update(m.fetch(time.Time{})); m.err != nil {
			return m.err
		}
		if term.IsTerminal(int(os.Stdout.Fd())) {
			if _, err := tea.NewProgram(m, tea.WithContext(c.Context())).Run(); c.Context().Err() == nil {
				return cmp.Or(m.err, err)
			}
			return nil
		}
		if m.Update(m.Init()()); m.err == nil {
			fmt.Fprintln(c.OutOrStdout(), strings.Join(m.lines(), "\n"))
		}
		return m.err
	}
	return c
}

// top shows the difference between the last two reports.
type top struct {
	ctx           context.Context
	path          string
	interval      time.Duration
	before, now   report
	err           error
	width, height int // 0 without a terminal
}

func (m *top) fetch(time.Time) tea.Msg {
	r, err := control.Ask[report](m.ctx, m.path, "status")
	if err != nil {
		return err
	}
	return r
}

func (m *top) Init() tea.Cmd { return tea.Tick(m.interval, m.fetch) }

func (m *top) Update(message tea.Msg) (tea.Model, tea.Cmd) {
	switch message := message.(type) {
	case report:
		m.before, m.now = m.now, message
		return m, m.Init()
	case error:
		m.err = message
		return m, tea.Quit
	case tea.WindowSizeMsg:
		m.width, m.height = message.Width, message.Height
	case tea.KeyPressMsg:
		if slices.Contains([]string{"q", "esc", "ctrl+c"}, message.String()) {
			return m, tea.Quit
		}
	}
	return m, nil
}

func (m *top) View() tea.View {
	lines := m.lines()
	lines[0] = ansi.Style{}.Bold().Styled(lines[0]) + "   q quits"
	for i := 1; i < len(lines); i++ {
		if lines[i-1] == "" { // a table's titles
			lines[i] = ansi.Style{}.Reverse(true).Styled(lines[i] + strings.Repeat(" ", max(m.width-len(lines[i]), 0)))
		}
	}
	return tea.View{Content: strings.Join(lines, "\n"), AltScreen: true}
}

// activity is a table's row, and what it did in the interval.
type activity struct {
	cells []string
	millrace.Counters
}

func (a activity) operations() uint64 { return a.Reads + a.Writes + a.Others + a.Errors }

func (m *top) lines() []string {
	oldVolumes, oldHosts := map[string]millrace.Counters{}, map[uint64]millrace.Counters{}
	for _, v := range m.before.Volumes {
		oldVolumes[v.Name] = v.Counters
		for _, h := range v.Hosts {
			oldHosts[h.Session] = h.Counters
		}
	}
	var volumes, hosts []activity
	for _, v := range m.now.Volumes {
		size := "-"
		if v.Folder == "" {
			var sum int64
			for _, d := range v.Disks {
				sum += d.Size
			}
			size = humanize.IBytes(uint64(sum))
		}
		volumes = append(volumes, activity{[]string{v.Name, size, strconv.Itoa(len(v.Hosts))}, since(oldVolumes[v.Name], v.Counters)})
		for _, h := range v.Hosts {
			cells := []string{h.Address.String(), h.Name, v.Name, h.Protocol}
			hosts = append(hosts, activity{m.unlessNarrow(cells, 1), since(oldHosts[h.Session], h.Counters)})
		}
	}
	tables := []*table{
		m.rateTable(volumes, "VOLUME", ">SIZE", ">HOSTS"),
		m.rateTable(hosts, m.unlessNarrow([]string{"HOST", "NAME", "VOLUME", "PROTOCOL"}, 1)...),
		vectorTable(&m.before, &m.now),
	}
	lines := heading(&m.now)
	height := rowsEach(tables, m.height-len(lines))
	if m.height == 0 {
		height = 0
	}
	for _, t := range tables {
		lines = append(lines, t.lines(m.width, height)...)
	}
	return lines
}

// unlessNarrow drops a column if the terminal has little room.
func (m *top) unlessNarrow(cells []string, column int) []string {
	if m.width > 0 && m.width < 120 {
		return slices.Delete(cells, column, column+1)
	}
	return cells
}

// rowsEach returns the most rows that any one table may have, if all are to fit in space lines.
func rowsEach(tables []*table, space int) int {
	for rows := space; rows > 2; rows-- {
		needed := 0
		for _, t := range tables {
			needed += 2 + min(len(t.rows), rows)
		}
		if needed <= space {
			return rows
		}
	}
	return 2
}

func (m *top) rateTable(rows []activity, titles ...string) *table {
	seconds := (m.now.Uptime - m.before.Uptime).Seconds()
	t := newTable(append(titles, ">IOPS", ">READ/s", ">WRITE/s", ">LATENCY", ">ERRORS")...)
	slices.SortStableFunc(rows, func(a, b activity) int { return cmp.Compare(b.operations(), a.operations()) })
	for _, row := range rows {
		latency := "-"
		if count := row.operations(); count > 0 {
			latency = shortDuration(row.Busy / time.Duration(count))
		}
		t.add(append(row.cells, short(float64(row.operations())/seconds), humanize.IBytes(uint64(float64(row.ReadBytes)/seconds)),
			humanize.IBytes(uint64(float64(row.WrittenBytes)/seconds)), latency, strconv.FormatUint(row.Errors, 10))...)
	}
	return t
}

func shortDuration(d time.Duration) string {
	switch {
	case d < time.Microsecond:
		return "<1 µs"
	case d < 10*time.Millisecond:
		return fmt.Sprint(d.Microseconds(), " µs")
	}
	return fmt.Sprint(d.Milliseconds(), " ms")
}

// since never goes below zero, as counters would for a volume that was removed and added in between.
func since(before, now millrace.Counters) millrace.Counters {
	less := func(a, b uint64) uint64 { return a - min(a, b) }
	return millrace.Counters{
		Reads: less(now.Reads, before.Reads), Writes: less(now.Writes, before.Writes), Others: less(now.Others, before.Others),
		ReadBytes: less(now.ReadBytes, before.ReadBytes), WrittenBytes: less(now.WrittenBytes, before.WrittenBytes),
		Errors: less(now.Errors, before.Errors), Busy: max(now.Busy-before.Busy, 0),
	}
}
