package millrace_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
)

const module = "github.com/millrace-storage/millrace"

// layers runs from the bottom up. A package belongs to the entry that is the longest prefix of its path, and
// imports only within that entry or from lower layers. So no protocol can import another.
var layers = [][]string{
	{"internal/fifo", "internal/offheap", "internal/pageset", "internal/units", "internal/loglimit", "internal/spelling",
		"internal/access", "internal/state", "internal/reservation", "internal/reactor", "volume"},
	{"internal/stream", "internal/uring", "internal/optin", "internal/native"},
	{"internal/rdma", "volume/file", "volume/memory", "volume/rbd", "volume/volumetest"},
	{"internal/engine"},
	{"internal/target", "internal/initiator"},
	{"internal/protocol"},
	{"internal/rtrs", "internal/scsi", "internal/oncrpc"},
	{"internal/nvme", "internal/rnbd", "internal/srp", "internal/iscsi", "internal/nfs"},
	{""},
	{"hardware", "internal/testbed", "internal/load", "internal/transfer", "internal/ublk", "internal/configfile", "internal/control", "internal/metrics"},
	{"internal/doctor"},
	{"cmd", "bench", "torture"},
}

func layerOf(t *testing.T, path string) (level int, entry string) {
	path, level = strings.TrimPrefix(strings.TrimPrefix(path, module), "/"), -1
	for i, layer := range layers {
		for _, prefix := range layer {
			if (path == prefix || strings.HasPrefix(path, prefix+"/")) && len(prefix) >= len(entry) {
				level, entry = i, prefix
			}
		}
	}
	if level < 0 {
		t.Errorf("%s has no layer", path)
	}
	return level, entry
}

func goList(t *testing.T, args ...string) []string {
	output, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	testbed.Must(t, err)
	return strings.Split(strings.TrimSpace(string(output)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := strings.Fields(line)
		level, entry := layerOf(t, paths[0])
		for _, imported := range paths[1:] {
			if !strings.HasPrefix(imported, module) {
				continue
			}
			if theirs, theirEntry := layerOf(t, imported); theirs >= level && theirEntry != entry {
				t.Errorf("%s imports %s", paths[0], imported)
			}
			knowsProviders := slices.Contains([]string{"internal/engine", "hardware", "internal/rdma"}, entry)
			if strings.Contains(imported, "/internal/rdma/") && !knowsProviders || strings.Contains(imported, "/volume/") && entry != "" && level < 8 {
				t.Errorf("%s knows the provider or back end %s", paths[0], imported)
			}
		}
	}
}

func TestTheLibraryLinksNoneOfTheCommandsDependencies(t *testing.T) {
	for _, path := range goList(t, "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", ".") {
		if !slices.Contains([]string{"", module, "github.com/google/uuid"}, path) && !strings.HasPrefix(path, "golang.org/x/") {
			t.Errorf("it links %s", path)
		}
	}
}

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	pages, _ := filepath.Glob("docs/*.md")
	guides, _ := filepath.Glob("docs/guides/*.md")
	link := regexp.MustCompile(`\]\(([^):#]+)[#)]`)
	for _, page := range slices.Concat(pages, guides, []string{"README.md"}) {
		text, err := os.ReadFile(page)
		testbed.Must(t, err)
		for _, match := range link.FindAllSubmatch(text, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), string(match[1]))); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
