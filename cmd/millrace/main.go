// Command millrace serves and consumes storage over Linux's RDMA storage protocols and their TCP bindings.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	_ "github.com/millrace-storage/millrace/hardware"   // RDMA cards
	_ "github.com/millrace-storage/millrace/volume/rbd" // rbd:POOL/IMAGE
)

// exitStatus ends the program with a status, and nothing more to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() { os.Exit(run()) }

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, unix.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the program at once

	err := newRoot().ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "millrace:", printable(strings.Join(strings.Fields(err.Error()), " ")))
		return 1
	}
	return 0
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "millrace",
		Short:         "Serve and consume storage over RDMA and TCP",
		Example:       "  millrace serve mem:1G --run 'millrace bench nvme+rdma://127.0.0.1/mem'",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(c *cobra.Command, err error) error {
		return fmt.Errorf("%w: see %s --help", err, c.CommandPath())
	})
	root.AddCommand(serveCommand(), infoCommand(), cpCommand(), benchCommand(), mapCommand(),
		statusCommand(), topCommand(), reloadCommand(), doctorCommand(), versionCommand(), manualCommand())
	return root
}
