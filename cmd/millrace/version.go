package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version may be set by the linker. Otherwise it is what the Go tool recorded.
var version string

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  exactArgs(0),
		Run: func(c *cobra.Command, _ []string) {
			recorded := "(devel)"
			if build, ok := debug.ReadBuildInfo(); ok {
				recorded = cmp.Or(build.Main.Version, recorded)
			}
			fmt.Fprintln(c.OutOrStdout(), "millrace", cmp.Or(version, recorded), runtime.Version(), runtime.GOOS+"/"+runtime.GOARCH)
		},
	}
}
