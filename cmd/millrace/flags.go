package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace/internal/units"
)

// sizeFlag is a flag that takes forms such as 4k.
type sizeFlag struct{ value *int }

func (sizeFlag) Type() string     { return "size" }
func (f sizeFlag) String() string { return strconv.Itoa(*f.value) }

func (f sizeFlag) Set(text string) error {
	size, err := units.ParseSize(text)
	*f.value = int(size)
	return err
}

// withQueueFlags adds --queues and --poll-queues, where they were given, to a URL's options.
func withQueueFlags(c *cobra.Command, url string) string {
	for flag, option := range map[string]string{"queues": "nr_io_queues", "poll-queues": "nr_poll_queues"} {
		if !c.Flags().Changed(flag) {
			continue
		}
		separator := "?"
		if strings.Contains(url, "?") {
			separator = "&"
		}
		url += separator + option + "=" + c.Flag(flag).Value.String()
	}
	return url
}

// exactArgs names what is missing, rather than counting it.
func exactArgs(n int) cobra.PositionalArgs {
	return func(c *cobra.Command, args []string) error {
		if len(args) != n {
			return fmt.Errorf("usage: %s", c.UseLine())
		}
		return nil
	}
}
