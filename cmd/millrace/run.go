package main

import (
	"context"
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
	// Once the shell has run, only its status counts: after a signal, Run fails even if that is 0.
	if err := shell.Run(); shell.ProcessState == nil {
		return err
	}
	switch status := shell.ProcessState.Sys().(syscall.WaitStatus); {
	case status.Signaled():
		return exitStatus(128 + status.Signal())
	case status.ExitStatus() != 0:
		return exitStatus(status.ExitStatus())
	}
	return nil
}
