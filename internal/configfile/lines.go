package configfile

import (
	"fmt"
	"maps"
	"sort"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// lines holds the line of each key, written as in volume.2.allow.0. Line 0 stands for the command line.
type lines map[string]int

func join(at string, name any) string {
	return strings.TrimPrefix(fmt.Sprint(at, ".", name), ".")
}

// find returns the line of a key, or else of the nearest table around it.
func (l lines) find(key string) int {
	for {
		if line, ok := l[key]; ok {
			return line
		}
		table, _, nested := strings.CutLast(key, ".")
		if !nested {
			return 0
		}
		key = table
	}
}

func (l lines) forget(key string) {
	maps.DeleteFunc(l, func(other string, _ int) bool { return strings.HasPrefix(other, key+".") })
	l[key] = 0
}

type indexer struct {
	lines    lines
	newlines []int          // offsets
	tables   map[string]int // how many each array of tables has so far
}

// indexLines takes a document that is known to be valid.
func indexLines(data []byte) lines {
	x := indexer{lines: lines{}, tables: map[string]int{}}
	for offset, b := range data {
		if b == '\n' {
			x.newlines = append(x.newlines, offset)
		}
	}
	var parser unstable.Parser
	parser.Reset(data)
	for table := ""; parser.NextExpression(); {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			x.value(x.key(table, node), node.Value())
		} else {
			table = x.key("", node)
		}
	}
	return x.lines
}

func (x *indexer) note(key string, node *unstable.Node) {
	if _, seen := x.lines[key]; !seen && node.Raw.Length > 0 {
		x.lines[key] = sort.SearchInts(x.newlines, int(node.Raw.Offset)) + 1
	}
}

// key follows a dotted key, through the latest table of each array of tables.
func (x *indexer) key(at string, node *unstable.Node) string {
	for parts := node.Key(); parts.Next(); {
		at = join(at, string(parts.Node().Data))
		x.note(at, parts.Node())
		if node.Kind == unstable.ArrayTable && parts.IsLast() {
			x.tables[at]++
		}
		if count := x.tables[at]; count > 0 {
			at = join(at, count-1)
			x.note(at, parts.Node())
		}
	}
	return at
}

func (x *indexer) value(at string, node *unstable.Node) {
	x.note(at, node)
	for i, children := 0, node.Children(); children.Next(); i++ {
		if child := children.Node(); child.Kind == unstable.KeyValue {
			x.value(x.key(at, child), child.Value())
		} else {
			x.value(join(at, i), child)
		}
	}
}
