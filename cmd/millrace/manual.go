package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func manualCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "manual",
		Short:  "Print the manual page, in roff",
		Hidden: true,
		Args:   exactArgs(0),
		Run:    func(c *cobra.Command, _ []string) { printManual(c.OutOrStdout(), c.Root()) },
	}
}

const manualEnd = `.SH ENVIRONMENT
.TP
.BR STATE_DIRECTORY ", " XDG_STATE_HOME
The state folder is the first, or else millrace in the second, or else ~/.local/state/millrace.
.TP
.B MILLRACE_CONTROL
The control socket for status, top and reload. serve \-\-run sets it.
.SH FILES
.TP
.I /etc/millrace/millrace.toml
The settings of millrace.service.
.TP
.I /var/lib/millrace
Its state folder. Hosts know their disks by the name that is kept there.
.TP
.I /usr/share/doc/millrace/docs
The reference and the guides.
.SH SEE ALSO
.BR nvme (1),
.BR iscsiadm (8),
.BR nfs (5)
`

// printManual makes the page from the commands' own help, so that the two agree.
func printManual(out io.Writer, root *cobra.Command) {
	escape := strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "\n", "\n\\&").Replace
	fmt.Fprintf(out, ".TH MILLRACE 1\n.ad l\n.nh\n.SH NAME\nmillrace \\- %s\n.SH SYNOPSIS\n.B millrace\n.I COMMAND\n[arguments]\n.SH COMMANDS\n", escape(root.Short))
	for _, c := range root.Commands() {
		if !c.IsAvailableCommand() {
			continue
		}
		fmt.Fprintf(out, ".SS millrace %s\n%s.\n", escape(c.Use), escape(c.Short))
		if c.Long != "" {
			fmt.Fprintf(out, ".PP\n%s\n", escape(strings.TrimSpace(c.Long)))
		}
		c.Flags().VisitAll(func(f *pflag.Flag) {
			argument, usage := pflag.UnquoteUsage(f)
			if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, f.DefValue) {
				usage += " (default " + f.DefValue + ")"
			}
			fmt.Fprintf(out, ".TP\n\\fB\\-\\-%s\\fR \\fI%s\\fR\n%s\n", escape(f.Name), escape(argument), escape(usage))
		})
		if c.Example != "" {
			fmt.Fprintf(out, ".PP\n.EX\n%s\n.EE\n", escape(c.Example))
		}
	}
	_, _ = io.WriteString(out, manualEnd)
}
