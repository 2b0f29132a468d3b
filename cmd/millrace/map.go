package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/rnbd"
	"github.com/millrace-storage/millrace/internal/ublk"
)

func mapCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "map URL",
		Short: "Make a volume a local block device, until stopped",
		Long: "Make a volume a local block device through ublk, print its path, and serve it until stopped.\n" +
			"In place of a URL it takes what Linux's RNBD client takes in map_device.",
		Example: "  millrace map nvme+tcp://10.0.0.1/disk\n  millrace map sessname=s path=ip:10.0.0.1 device_path=disk nr_poll_queues=2",
		RunE: func(c *cobra.Command, args []string) error {
			url, err := urlToMap(c, args)
			if err != nil {
				return err
			}
			return mapVolume(c, withQueueFlags(c, url))
		},
	}
	c.Flags().Int("poll-queues", 0, "serve on this many polled queues (-1: one per core)")
	return c
}

func urlToMap(c *cobra.Command, args []string) (string, error) {
	if text := strings.Join(args, " "); strings.Contains(text, "=") && !millrace.IsURL(text) {
		return rnbd.URLOf(text)
	}
	if err := exactArgs(1)(c, args); err != nil {
		return "", err
	}
	return args[0], nil
}

func mapVolume(c *cobra.Command, url string) error {
	control, err := ublk.Open()
	if err != nil {
		return err
	}
	defer control.Close()
	client := newClient()
	volume, err := client.Open(c.Context(), url)
	if err != nil {
		return err
	}
	defer volume.Close()
	device, err := control.Map(volume, client.Logger)
	if err != nil {
		return err
	}
	if _, err = fmt.Fprintln(c.OutOrStdout(), device.Path); err == nil {
		select {
		case <-c.Context().Done():
		case err = <-device.Failed():
		}
	}
	if err = errors.Join(err, device.Close()); volume.Info().ReadOnly {
		return err
	}
	return errors.Join(err, volume.Flush(context.Background()))
}
