package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"
)

// table aligns text that peers may have supplied.
type table struct {
	titles []string // with ">" in front of those of numbers
	rows   [][]string
}

func newTable(titles ...string) *table { return &table{titles: titles} }

func (t *table) add(cells ...string) {
	for i := range cells {
		cells[i] = printable(cells[i])
	}
	t.rows = append(t.rows, cells)
}

// lines returns an empty line, the titles and the rows, or nothing if there are no rows. Unless they are 0,
// width narrows the widest column of text, and height limits the rows.
func (t *table) lines(width, height int) []string {
	if len(t.rows) == 0 {
		return nil
	}
	rows, hidden := t.rows, 0
	if height > 0 && len(rows) > height {
		rows, hidden = rows[:height-1], len(rows)-height+1
	}
	titles := make([]string, len(t.titles))
	for i, title := range t.titles {
		titles[i] = strings.TrimPrefix(title, ">")
	}
	rows = slices.Insert(slices.Clone(rows), 0, titles)
	widths := t.widths(rows, width)
	lines := []string{""}
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if excess := ansi.StringWidth(cell) - widths[i]; excess > 0 {
				cell = ansi.TruncateLeft(cell, excess+1, "…") // names differ at their ends
			}
			padding := strings.Repeat(" ", max(widths[i]-ansi.StringWidth(cell), 0))
			if cells[i] = cell + padding; t.titles[i] != titles[i] {
				cells[i] = padding + cell
			}
		}
		lines = append(lines, strings.TrimRight(strings.Join(cells, "  "), " "))
	}
	if hidden > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", hidden))
	}
	return lines
}

func (t *table) widths(rows [][]string, limit int) []int {
	const narrowest = 8
	widths, total := make([]int, len(t.titles)), -2
	for i := range widths {
		for _, row := range rows {
			if i < len(row) {
				widths[i] = max(widths[i], ansi.StringWidth(row[i]))
			}
		}
		total += widths[i] + 2
	}
	for ; limit > 0 && total > limit; total-- {
		widest := 0
		for i, title := range t.titles {
			if title[0] != '>' && widths[i] > widths[widest] {
				widest = i
			}
		}
		if widths[widest] <= narrowest {
			break
		}
		widths[widest]--
	}
	return widths
}
