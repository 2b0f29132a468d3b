package millrace_test

import (
	"bytes"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestTheTestsThatTheManualNamesExist(t *testing.T) {
	var sources []byte
	testbed.Must(t, fs.WalkDir(os.DirFS("."), ".", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(path, "_test.go") {
			var source []byte
			source, err = os.ReadFile(path)
			sources = append(sources, source...)
		}
		return err
	}))
	page, err := os.ReadFile("docs/reliability.md")
	testbed.Must(t, err)
	for _, match := range regexp.MustCompile("`(Test\\w+)`").FindAllSubmatch(page, -1) {
		if !bytes.Contains(sources, []byte("func "+string(match[1])+"(")) {
			t.Errorf("there is no %s", match[1])
		}
	}
}
