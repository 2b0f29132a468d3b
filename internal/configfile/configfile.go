// Package configfile reads a server's settings from a TOML file, and from flags, which are a short form of it.
package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/millrace-storage/millrace"
)

// Version is the format that this release reads. A file that states none has version 1.
const Version = 1

const maxFileSize = 16 << 20

// Table is a TOML table. Its values are string, int64, bool, []any and Table.
type Table = map[string]any

// Flags is what the command line says, in the file's terms.
type Flags struct {
	// Settings replace the file's, key by key. Their volumes come after the file's.
	Settings Table
	// EveryVolume replaces keys in each volume and disk.
	EveryVolume Table
}

// Settings is a checked file.
type Settings struct {
	millrace.Config
	Metrics   string
	LogFormat string
	// Exposed says that the file holds secrets, and that any user can read it.
	Exposed bool

	path  string
	lines lines
}

// Load reads the file at path, if that is not empty, and lays flags over it.
func Load(path string, flags Flags) (*Settings, error) {
	if path == "" {
		return Parse("", nil, flags)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration: %w", err)
	}
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is not a configuration file: it has more than %d MiB", path, maxFileSize>>20)
	}
	s, err := Parse(path, data, flags)
	if info, statErr := file.Stat(); err == nil && statErr == nil && info.Mode()&fs.FileMode(0o004) != 0 {
		for _, v := range s.Volumes {
			s.Exposed = s.Exposed || v.Secrets != millrace.Secrets{}
		}
	}
	return s, err
}

// Parse is Load for a file that has been read. Relative paths in it start at its folder.
func Parse(path string, data []byte, flags Flags) (*Settings, error) {
	s := &Settings{path: path, Patient: path != "", Engine: millrace.Engine{Spin: true}}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	document := Table{}
	if err := toml.Unmarshal(data, &document); err != nil {
		return nil, syntaxError(path, data, err)
	}
	if path != "" && len(document) == 0 { // as it is while an editor saves it
		return nil, fmt.Errorf("%s has no settings: to serve nothing, write version = %d in it", path, Version)
	}
	s.lines = indexLines(data)
	s.overlay(document, flags.Settings, "")
	if err := (&decoder{Settings: s, everyVolume: flags.EveryVolume}).document(document); err != nil {
		return nil, s.Explain(err)
	}
	return s, nil
}

func syntaxError(path string, data []byte, err error) error {
	cause := strings.TrimPrefix(err.Error(), "toml: ")
	positioned, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: not valid TOML: %s", path, cause)
	}
	line, column := positioned.Position()
	if !utf8.Valid(data) {
		cause = "save the file as UTF-8"
	} else if all := bytes.Split(data, []byte("\n")); line <= len(all) && column <= len(all[line-1]) {
		// The parser would name the first byte of a curly quote or a no-break space.
		if r, size := utf8.DecodeRune(all[line-1][column-1:]); size > 1 {
			cause = fmt.Sprintf("%U at column %d is not a plain space, quote or letter: type it again", r, column)
		}
	}
	return fmt.Errorf("%s:%d: not valid TOML: %s", path, line, cause)
}

// overlay puts the flags' values into the document, and marks them as coming from no line.
func (s *Settings) overlay(document, flags Table, at string) {
	for name, value := range flags {
		key := join(at, name)
		inner, isTable := value.(Table)
		existing, hasTable := document[name].(Table)
		volumes, hasList := document[name].([]any)
		switch {
		case isTable && hasTable:
			s.overlay(existing, inner, key)
		case key == "volume" && document[name] != nil && !hasList: // the decoder refuses it
		case key == "volume":
			for _, v := range value.([]any) {
				s.lines.forget(join(key, len(volumes)))
				volumes = append(volumes, v)
			}
			document[name] = volumes
		default:
			s.lines.forget(key)
			document[name] = value
		}
	}
}

// Explain puts the file and line in front of an error that names a setting from the file.
func (s *Settings) Explain(err error) error {
	if blamed, ok := errors.AsType[*millrace.ConfigError](err); ok {
		if line := s.lines.find(blamed.Key); line > 0 {
			return fmt.Errorf("%s:%d: %w", s.path, line, err)
		}
	}
	return err
}

// CheckFixed refuses a change to what the command takes only when it starts.
func (s *Settings) CheckFixed(next *Settings) error {
	var key string
	switch {
	case s.Metrics != next.Metrics:
		key = "metrics"
	case s.LogFormat != next.LogFormat:
		key = "log_format"
	default:
		return nil
	}
	return next.Explain(fault(key, "a change to %s needs a restart", key))
}

// resolve makes a path from the file independent of the working folder.
func (s *Settings) resolve(key, path string) (string, error) {
	if path == "" || filepath.IsAbs(path) || s.lines.find(key) == 0 {
		return path, nil
	}
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		home, err := os.UserHomeDir()
		return filepath.Join(home, rest), err
	}
	return filepath.Abs(filepath.Join(filepath.Dir(s.path), path))
}
