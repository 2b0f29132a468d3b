// Package state keeps the small files that must outlive a server: its name, reservations and keys.
package state

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Dir is a state folder. It is created when something is first stored.
type Dir string

// Locate returns the chosen folder, or else systemd's for this service, or else the user's XDG one.
func Locate(chosen string) (Dir, error) {
	service, _, _ := strings.Cut(os.Getenv("STATE_DIRECTORY"), ":")
	if dir := cmp.Or(chosen, service); dir != "" {
		return Dir(dir), nil
	}
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("no place for the state folder (%w): choose one with --state-dir", err)
		}
		base = filepath.Join(home, ".local", "state")
	}
	return Dir(filepath.Join(base, "millrace")), nil
}

// Path returns where a file is kept.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Load returns a file's contents, or nil if it has never been stored.
func (d Dir) Load(name string) ([]byte, error) {
	data, err := os.ReadFile(d.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, explain(err)
}

// Store replaces a file, atomically and durably.
func (d Dir) Store(name string, data []byte) error { return explain(d.publish(name, data, os.Rename)) }

// Keep returns a file's contents, after storing initial if it has none. Racing servers agree on one value.
func (d Dir) Keep(name string, initial []byte) ([]byte, error) {
	if data, err := d.Load(name); data != nil || err != nil {
		return data, err
	}
	if err := d.publish(name, initial, os.Link); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, explain(err)
	}
	return d.Load(name)
}

func (d Dir) publish(name string, data []byte, move func(from, to string) error) error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(string(d), ".draft-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := move(draft.Name(), d.Path(name)); err != nil {
		return err
	}
	folder, err := os.Open(string(d))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func explain(err error) error {
	if err != nil {
		return fmt.Errorf("cannot use the state folder (%w): fix it, or choose another with --state-dir", err)
	}
	return nil
}
