package millrace

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/millrace-storage/millrace/volume"
)

// Volume is one thing to serve: a Source, or a Backend.
type Volume struct {
	// Name is what URLs call it: up to 64 letters, digits, dots, hyphens and underscores. The default is
	// made from Source.
	Name string
	// Source is a file, a block device, a folder, mem:SIZE, null:SIZE or, with package volume/rbd, rbd:POOL/IMAGE.
	Source string
	// Backend is storage of the caller's own, which the caller closes after the server or its Remove.
	Backend volume.Volume

	ReadOnly bool
	// NoRootSquash lets the root user of an NFS host act as root in a folder, rather than as nobody.
	NoRootSquash bool
	// BlockSize defaults to that of a device, and otherwise to 512.
	BlockSize int
	// Direct bypasses the page cache for a file. Block devices always do.
	Direct bool
	// Allow, if not empty, replaces Config.Allow for this volume.
	Allow []string
	// Secrets makes hosts authenticate.
	Secrets Secrets
	// Disks are further namespaces or LUNs under the same name. Source or Backend is LUN 0 and namespace 1.
	Disks []Disk
}

// Disk is a further namespace or LUN of a Volume, whose fields of the same names it mirrors. Its
// identifiers derive from the volume's name and its LUN.
type Disk struct {
	// LUN is from 1 to 255. The NVMe namespace is LUN + 1.
	LUN     int
	Source  string
	Backend volume.Volume

	ReadOnly  bool // also set by the volume's
	BlockSize int
	Direct    bool
}

const (
	maxNameLength = 64
	maxLUN        = 255
)

var (
	validName   = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]*$`)
	invalidRuns = regexp.MustCompile(`[^A-Za-z0-9._-]+`)
)

// ParseVolume reads the command line's form, [NAME=]SOURCE. An existing file is never split at its "=".
func ParseVolume(text string) Volume {
	name, source, named := strings.Cut(text, "=")
	if _, err := os.Stat(text); !named || err == nil || strings.Contains(name, "/") {
		return Volume{Source: text}
	}
	return Volume{Name: name, Source: source}
}

func checkName(what, name string) error {
	if len(name) > maxNameLength || !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a %s: use up to %d letters, digits, dots, hyphens and underscores", name, what, maxNameLength)
	}
	return nil
}

// tidyName makes a name from arbitrary text. Identifiers derive from it, so its rules never change.
func tidyName(text string) string {
	name := strings.Trim(invalidRuns.ReplaceAllString(text, "-"), ".-")
	return name[:min(len(name), maxNameLength)]
}

// name returns the checked or the default name.
func (v *Volume) name() (string, error) {
	if v.Name != "" || v.Backend != nil {
		return v.Name, checkName("volume", v.Name)
	}
	base, rest := splitSource(v.Source)
	if base == "" || rest == "" {
		path, err := filepath.Abs(v.Source)
		if err != nil {
			return "", err
		}
		if base = filepath.Base(path); filepath.Ext(base) != base {
			base = strings.TrimSuffix(base, filepath.Ext(base))
		}
	} else if _, image, ok := strings.Cut(rest, "/"); ok {
		base = image
	}
	if name := tidyName(base); name != "" {
		return name, nil
	}
	return "", fmt.Errorf("no name can be made from %q: give one, as in NAME=PATH", v.Source)
}
