package main

import (
	"errors"
	"fmt"
	"html"
	"math"
	"os"
	"slices"
	"strings"
)

const (
	page        = "docs/performance.md"
	chart       = "docs/performance.svg"
	tableHeader = "| Case | Work | Millrace | Against | Ratio (spread) | Target |\n|---|---|---|---|---|---|\n"
)

// row is the cells of one result.
type row []string

func (r row) String() string { return "| " + strings.Join(r, " | ") + " |" }

func parseRow(line string) row {
	if cells := strings.Split(strings.TrimSuffix(strings.TrimPrefix(line, "| "), " |"), " | "); len(cells) == 6 && strings.HasPrefix(line, "| `") {
		return cells
	}
	return nil
}

func quantity(value float64, unit string) string {
	switch {
	case unit == perSecond && value >= 1e4:
		return fmt.Sprintf("%.0f k/s", value/1e3)
	case unit == perSecond:
		return fmt.Sprintf("%.0f/s", value)
	case value >= 100:
		return fmt.Sprintf("%.0f %s", value, unit)
	}
	return fmt.Sprintf("%.3g %s", value, unit)
}

// publish replaces each result's row in the page. A new row goes behind the last of its subject, or ends the first table.
func publish(rows []row) error {
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	lines := strings.Split(string(text), "\n")
	for _, r := range rows {
		subject, _, _ := strings.Cut(r[0], "/")
		lastWith := func(prefix string) (last int) {
			for i, line := range lines {
				if old := parseRow(line); old != nil && strings.HasPrefix(old[0], prefix) {
					last = i
				}
			}
			return last
		}
		if same := lastWith(r[0]); same > 0 {
			lines[same] = r.String()
		} else if kin := lastWith(subject + "/"); kin > 0 {
			lines = slices.Insert(lines, kin+1, r.String())
		} else {
			table := slices.Index(lines, strings.Split(tableHeader, "\n")[0])
			lines = slices.Insert(lines, table+slices.Index(lines[table:], ""), r.String())
		}
	}
	return errors.Join(os.WriteFile(page, []byte(strings.Join(lines, "\n")), 0o644), os.WriteFile(chart, draw(lines), 0o644))
}

// draw charts every ratio that has a target, on a logarithmic scale.
func draw(lines []string) []byte {
	const top, pitch, origin, perDoubling = 30, 20, 400.0, 70.0
	x := func(ratio float64) float64 { return origin + perDoubling*min(max(math.Log2(ratio), -2), 5) }
	var body strings.Builder
	y := top
	for _, line := range lines {
		var ratio, goal float64
		r := parseRow(line)
		if r == nil {
			continue
		}
		if n, _ := fmt.Sscanf(strings.Fields(r[4])[0]+" "+r[5], "**%f** %f", &ratio, &goal); n < 2 {
			continue
		}
		colour := "#2a7ab0"
		if strings.Contains(r[5], "short") {
			colour = "#d9822b"
		}
		fmt.Fprintf(&body, `<text x="8" y="%d">%s</text><rect x="%.0f" y="%d" width="%.0f" height="14" fill="%s"/>`,
			y+12, html.EscapeString(strings.Trim(r[0], "`")), min(x(ratio), origin), y+1, max(math.Abs(x(ratio)-origin), 1), colour)
		fmt.Fprintf(&body, `<path d="M%.0f %dv16" stroke="#000" stroke-width="2"/><text x="%.0f" y="%d">%.2f</text>`+"\n",
			x(goal), y, max(x(ratio), x(goal), origin)+6, y+12, ratio)
		y += pitch
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="800" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="#fff"/><text x="8" y="18" font-weight="bold">Millrace against each peer: further right is better, a mark is the target, orange falls short</text>
<path d="M%.0f %dV%d" stroke="#888"/>
%s</svg>
`, y+10, origin, top, y, body.String())
}
