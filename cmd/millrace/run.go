package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// runWhileServing runs a shell command with this program first on its PATH, under the name millrace.
func runWhileServing(ctx context.Context, command string, environment []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// A folder of its own, so that nothing else beside the program comes first too.
	bin, err := os.MkdirTemp("", "millrace-run-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(bin)
	if err := os.Symlink(self, filepath.Join(bin, "millrace")); err != nil {
		return err
	}
	shell := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	shell.Env = append(append(os.Environ(), environment...), "PATH="+bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
	shell.Cancel = func() error { return shell.Process.Signal(syscall.SIGTERM) }
	shell.WaitDelay = 10 * time.Second
	err = shell.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		if status := exit.Sys().(syscall.WaitStatus); status.Signaled() {
			return exitStatus(128 + status.Signal())
		}
		return exitStatus(exit.ExitCode())
	}
	return err
}
