package main

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/configfile"
	"github.com/millrace-storage/millrace/internal/doctor"
)

func doctorCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, and say what to change",
		Long: "Check cards, rdma-core, limits, io_uring, ublk and ports, and with --config the file and its sources.\n" +
			"Run it as the user who serves. It exits with 1 if it finds a problem.",
		Args: exactArgs(0),
	}
	path, asJSON := c.Flags().String("config", "", "check this configuration `file` too"), c.Flags().Bool("json", false, "print JSON")
	c.RunE = func(c *cobra.Command, _ []string) error {
		findings := append(doctor.Machine(), checkConfiguration(c.Context(), *path)...)
		if *asJSON {
			if err := printJSON(c.OutOrStdout(), findings); err != nil {
				return err
			}
		} else {
			for _, f := range findings {
				if fmt.Fprintf(c.OutOrStdout(), "%-8s %-14s %s\n", f.Verdict, f.Check, printable(f.Detail)); f.Remedy != "" {
					fmt.Fprintf(c.OutOrStdout(), "%23s %s\n", "->", printable(f.Remedy))
				}
			}
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Verdict == doctor.Problem }) {
			return exitStatus(1)
		}
		return nil
	}
	return c
}

func checkConfiguration(ctx context.Context, path string) (findings []doctor.Finding) {
	add := func(verdict doctor.Verdict, check, detail, remedy string) {
		findings = append(findings, doctor.Finding{Check: check, Verdict: verdict, Detail: detail, Remedy: remedy})
	}
	settings, err := configfile.Load(path, configfile.Flags{})
	if err != nil {
		add(doctor.Problem, "configuration", err.Error(), "")
		return findings
	}
	ports, gaps, err := settings.Check()
	if err != nil {
		add(doctor.Problem, "configuration", settings.Explain(err).Error(), "")
		return findings
	}
	if settings.Exposed {
		add(doctor.Problem, "configuration", "every user can read the secrets in "+path, "take that right away, with chmod o-r")
	} else if path != "" {
		add(doctor.OK, "configuration", path, "")
	}
	for _, gap := range gaps {
		add(doctor.Problem, "address", gap.Cause, "")
	}
	for _, v := range settings.Volumes {
		for _, d := range append(v.Disks, millrace.Disk{Source: v.Source, ReadOnly: v.ReadOnly}) {
			if millrace.IsPath(d.Source) {
				findings = append(findings, doctor.Source(d.Source, d.ReadOnly || v.ReadOnly))
			}
		}
	}
	if _, err := (&selector{config: path, stateDir: settings.StateDir}).find(ctx); err == nil && path != "" {
		add(doctor.OK, "port", "not checked: a server is running with this configuration", "")
		return findings
	}
	for _, port := range ports {
		fits := func(v millrace.Volume) bool { return mayServe(port.Protocol, v.Source) }
		if len(settings.Volumes) == 0 || slices.ContainsFunc(settings.Volumes, fits) {
			findings = append(findings, doctor.Port(port.Protocol, port.Address))
		}
	}
	return findings
}

// mayServe reports whether a source would start a protocol. A path that is missing may turn out to be either kind.
func mayServe(protocol, source string) bool {
	if !millrace.IsPath(source) {
		return protocol != "nfs"
	}
	info, err := os.Stat(source)
	return err != nil || info.IsDir() == (protocol == "nfs")
}
