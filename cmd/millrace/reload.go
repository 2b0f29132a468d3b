package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

func reloadCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "reload",
		Short: "Make a running server match its configuration file",
		Long: "Add and remove volumes, change access, and adopt the size of what has grown, while I/O goes on.\n" +
			"Hosts that lose their access are gone when this returns. If any part is refused, nothing changes.",
		Args: exactArgs(0),
	}
	which, asJSON := addSelector(c), c.Flags().Bool("json", false, "print JSON")
	c.RunE = func(c *cobra.Command, _ []string) error {
		done, err := which.ask[reloadReport](c.Context(), "reload")
		if err != nil {
			return err
		}
		out := c.OutOrStdout()
		if *asJSON {
			return printJSON(out, done)
		}
		for _, change := range done.Changes {
			fmt.Fprintln(out, printable(strings.Trim(fmt.Sprintf("%s: %s: %s", change.Volume, change.Kind, change.Detail), ": ")))
		}
		if len(done.Changes) == 0 {
			fmt.Fprintln(out, "Nothing has changed.")
		}
		printEndpoints(out, done.Endpoints)
		return nil
	}
	return c
}
