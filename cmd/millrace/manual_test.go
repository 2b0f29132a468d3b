package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/millrace-storage/millrace/internal/configfile"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// pages returns the text of the README and of docs, by path.
func pages(t *testing.T) map[string]string {
	docs, _ := filepath.Glob("../../docs/*.md")
	guides, _ := filepath.Glob("../../docs/guides/*.md")
	texts := map[string]string{}
	for _, path := range slices.Concat(docs, guides, []string{"../../README.md"}) {
		text, err := os.ReadFile(path)
		testbed.Must(t, err)
		texts[path] = string(text)
	}
	return texts
}

func TestTheManualAndTheCommandHaveTheSameFlags(t *testing.T) {
	texts, flagName := pages(t), regexp.MustCompile(`--([a-z-]+)`)
	for _, c := range newRoot().Commands() {
		// A command line ends with its code span, its line, a comment, or where another command starts.
		line, named := regexp.MustCompile(`millrace `+c.Name()+" [^`\n#'|&]*"), map[string]bool{}
		for path, text := range texts {
			for _, match := range flagName.FindAllStringSubmatch(strings.Join(line.FindAllString(text, -1), " "), -1) {
				if c.Flag(match[1]) == nil {
					t.Errorf("%s: %s has no %s", path, c.Name(), match[0])
				}
			}
			for _, match := range flagName.FindAllStringSubmatch(text, -1) {
				named[match[1]] = true
			}
		}
		c.Flags().VisitAll(func(f *pflag.Flag) {
			if !named[f.Name] {
				t.Errorf("no page names --%s of %s", f.Name, c.Name())
			}
		})
	}
}

func TestTheManualsConfigurationsAreValid(t *testing.T) {
	block, count := regexp.MustCompile("(?s)```toml\n(.*?)```"), 0
	const key = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:"
	for path, text := range pages(t) {
		for _, match := range block.FindAllStringSubmatch(text, -1) {
			settings, err := configfile.Parse(path, []byte(strings.ReplaceAll(match[1], "DHHC-1:00:...:", key)), configfile.Flags{})
			if count++; err == nil {
				_, _, err = settings.Check()
			}
			if err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
	}
	if count == 0 {
		t.Error("no example was found")
	}
}
