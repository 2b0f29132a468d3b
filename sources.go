package millrace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/millrace-storage/millrace/internal/optin"
	"github.com/millrace-storage/millrace/internal/spelling"
	"github.com/millrace-storage/millrace/internal/units"
	"github.com/millrace-storage/millrace/volume/file"
	"github.com/millrace-storage/millrace/volume/memory"
)

// storage is a volume that the server opened, and so closes.
type storage = optin.Storage

// sources opens the kinds of Source that have a prefix, given what follows it.
var sources = map[string]func(rest string, v *Volume) (storage, error){
	"mem":  sized(func(size int64) (storage, error) { return memory.New(size) }),
	"null": sized(func(size int64) (storage, error) { return memory.NewNull(size), nil }),
	"rbd":  openRBD,
}

func openRBD(name string, v *Volume) (storage, error) {
	if optin.OpenRBD == nil {
		return nil, errors.New(`this program was built without Ceph: import _ "github.com/millrace-storage/millrace/volume/rbd"`)
	}
	return optin.OpenRBD(name, v.ReadOnly)
}

func sized(open func(int64) (storage, error)) func(string, *Volume) (storage, error) {
	return func(_ string, v *Volume) (storage, error) {
		size, err := v.statedSize()
		if err != nil {
			return nil, err
		}
		return open(size)
	}
}

// statedSize returns the size in a Source that has one, and otherwise 0.
func (v *Volume) statedSize() (int64, error) {
	kind, text, prefixed := strings.Cut(v.Source, ":")
	if !prefixed || kind != "mem" && kind != "null" {
		return 0, nil
	}
	size, err := units.ParseSize(text)
	block := int64(max(v.BlockSize, 512))
	if size = (size + block - 1) / block * block; err == nil && size <= 0 { // rounded up, as for 0.1G
		err = fmt.Errorf("a volume cannot have the size %s", text)
	}
	return size, err
}

// splitSource returns a source's prefix and the rest, or no prefix and a path.
func splitSource(source string) (kind, rest string) {
	if kind, rest, prefixed := strings.Cut(source, ":"); prefixed && sources[kind] != nil {
		return kind, rest
	}
	return "", source
}

// IsPath reports whether a Source names a file, a device or a folder.
func IsPath(source string) bool {
	kind, path := splitSource(source)
	return kind == "" && path != ""
}

// folder returns the absolute path of a Source that is a folder, or "".
func (v *Volume) folder() string {
	if !IsPath(v.Source) {
		return ""
	}
	path := spelling.Existing(v.Source)
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return ""
	}
	path, _ = filepath.Abs(path) // Stat has found the working folder
	return path
}

func (v *Volume) open() (storage, error) {
	if kind, rest := splitSource(v.Source); kind != "" {
		return sources[kind](rest, v)
	}
	return file.Open(spelling.Existing(v.Source), file.Options{ReadOnly: v.ReadOnly, Direct: v.Direct})
}
