package main

import (
	"os"

	"github.com/spf13/cobra"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/millrace-storage/millrace/internal/transfer"
)

func cpCommand() *cobra.Command {
	var options transfer.Options
	c := &cobra.Command{
		Use:   "cp SOURCE DEST",
		Short: "Copy between files, folders and URLs, keeping holes",
		Example: "  millrace cp root.img nvme+rdma://10.0.0.1/disk --force\n  millrace cp nvme+tcp://10.0.0.1/disk backup.img\n" +
			"  millrace cp photos nfs+rdma://10.0.0.1/share",
		Args: exactArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			if term.IsTerminal(int(os.Stderr.Fd())) {
				display := mpb.New(mpb.WithOutput(os.Stderr))
				var bar *mpb.Bar
				options.Progress = func(total int64) func(int64) {
					bar = display.AddBar(total,
						mpb.PrependDecorators(decor.CountersKibiByte("% .1f / % .1f")),
						mpb.AppendDecorators(decor.AverageSpeed(decor.SizeB1024(0), "% .1f  "), decor.AverageETA(decor.ET_STYLE_GO)))
					return bar.IncrInt64
				}
				defer func() {
					if bar != nil {
						bar.Abort(false) // does nothing once the bar is full
					}
					display.Wait()
				}()
			}
			return transfer.Copy(c.Context(), newClient(), args[0], args[1], options)
		},
	}
	c.Flags().BoolVar(&options.Force, "force", false, "overwrite a volume or an existing file")
	return c
}
