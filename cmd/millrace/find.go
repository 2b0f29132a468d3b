package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace/internal/control"
	"github.com/millrace-storage/millrace/internal/state"
)

const (
	// controlVariable tells the command of --run which server is its own.
	controlVariable = "MILLRACE_CONTROL"
	// serviceState is the state folder of the packaged service.
	serviceState state.Dir = "/var/lib/millrace"
)

// selector is how the user picks one of several running servers.
type selector struct {
	pid                    int
	name, config, stateDir string
}

func addSelector(c *cobra.Command) *selector {
	s, f := &selector{}, c.Flags()
	f.IntVar(&s.pid, "pid", 0, "pick the server with this process `id`")
	f.StringVar(&s.name, "name", "", "pick the `server` with this name")
	f.StringVar(&s.config, "config", "", "pick the server that was started with this `file`")
	f.StringVar(&s.stateDir, "state-dir", "", "look in this state `folder` only")
	return s
}

// find returns the control socket of the one server that matches.
func (s *selector) find(ctx context.Context) (string, error) {
	if path := os.Getenv(controlVariable); path != "" && *s == (selector{}) {
		return path, nil
	}
	dir, err := state.Locate(s.stateDir)
	if err != nil {
		return "", err
	}
	paths := control.Find(dir)
	if s.stateDir == "" && dir != serviceState {
		paths = append(paths, control.Find(serviceState)...)
	}
	var found, choices []string
	for _, path := range paths {
		if id, err := control.Ask[identity](ctx, path, "identify"); err == nil && s.matches(id) {
			found = append(found, path)
			choices = append(choices, strings.TrimSpace(fmt.Sprintf("--pid %d for %s %s", id.PID, id.Name, id.Config)))
		}
	}
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return "", fmt.Errorf("%d servers are running: choose with %s", len(found), strings.Join(choices, ", or "))
	case len(paths) > 0:
		return "", errors.New("no running server matches")
	}
	return "", fmt.Errorf("no running server was found in %s: be root or the user who serves, or give its --state-dir", dir)
}

func (s *selector) matches(id identity) bool {
	return (s.pid == 0 || s.pid == id.PID) && (s.name == "" || s.name == id.Name) && (s.config == "" || samePath(s.config, id.Config))
}

func samePath(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	absolute, _ := filepath.Abs(a) // then it matches nothing
	return absolute == b || errFirst == nil && errSecond == nil && os.SameFile(first, second)
}

// ask finds the server, and sends it one command.
func (s *selector) ask[T any](ctx context.Context, command string) (result T, err error) {
	path, err := s.find(ctx)
	if err != nil {
		return result, err
	}
	return control.Ask[T](ctx, path, command)
}
