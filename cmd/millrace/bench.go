package main

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/load"
)

func benchCommand() *cobra.Command {
	job := load.Job{BlockSize: 4096}
	var force, asJSON bool
	c := &cobra.Command{
		Use:     "bench URL",
		Short:   "Measure a volume's speed",
		Example: "  millrace bench nvme+rdma://127.0.0.1/mem --depth 1 --poll-queues 1",
		Args:    exactArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			if err := job.Check(); err != nil {
				return err
			}
			if job.Writes() && !force {
				return fmt.Errorf("--rw %s overwrites the volume's data: add --force if you mean to", job.Pattern)
			}
			result, err := bench(c, args[0], job)
			if err != nil {
				return err
			}
			if job.Verify && result.Errors == 0 && c.Context().Err() != nil {
				return errors.New("stopped before all blocks were read back: nothing is proven")
			}
			if asJSON {
				err = printJSON(c.OutOrStdout(), result)
			} else {
				printResult(c.OutOrStdout(), &job, &result)
			}
			if result.Errors > 0 {
				err = errors.Join(err, fmt.Errorf("%d requests failed, the first with: %w", result.Errors, result.FirstError))
			}
			return err
		},
	}
	f := c.Flags()
	f.StringVar(&job.Pattern, "rw", "randread", "the `pattern`: randread, randwrite, read, write or randrw")
	f.Var(sizeFlag{&job.BlockSize}, "bs", "the size of a request")
	f.IntVar(&job.Depth, "depth", 32, "requests in flight on each queue")
	f.Int("queues", 1, "event-driven queues, each with its own connection")
	f.Int("poll-queues", 0, "run on this many polled queues instead (-1: one per core)")
	f.DurationVar(&job.Time, "time", 5*time.Second, "how long to run")
	f.IntVar(&job.Rate, "rate", 0, "at most this many requests a second on each queue")
	f.BoolVar(&job.Verify, "verify", false, "check that what was written reads back")
	f.BoolVar(&force, "force", false, "allow a pattern that writes")
	f.BoolVar(&asJSON, "json", false, "print JSON")
	return c
}

func bench(c *cobra.Command, url string, job load.Job) (load.Result, error) {
	url = withQueueFlags(c, url)
	device, err := newClient().Open(c.Context(), url)
	if err != nil {
		return load.Result{}, err
	}
	defer device.Close()
	info := device.Info()
	count, open := 1, device.Queue // also for a protocol that opens more unless it is told a number
	if info.PollQueues > 0 {
		count, open = info.PollQueues, device.PollQueue
	} else if strings.Contains(url, "nr_io_queues=") {
		count = info.Queues
	}
	queues := make([]*millrace.Queue, count)
	for i := range queues {
		if queues[i], err = open(i); err != nil {
			return load.Result{}, err
		}
	}
	return load.Run(c.Context(), info, queues, job)
}

func printResult(out io.Writer, job *load.Job, r *load.Result) {
	fmt.Fprintf(out, "%s of %s at depth %d: %s I/Os a second, %s/s\n", job.Pattern, humanize.IBytes(uint64(job.BlockSize)),
		job.Depth, humanize.Comma(int64(r.IOPS)), humanize.IBytes(uint64(r.BytesPerSecond)))
	fmt.Fprintf(out, "latency: median %.1f µs, 99%% %.1f µs, 99.9%% %.1f µs\n", r.P50, r.P99, r.P999)
	if job.Verify && r.Errors == 0 {
		fmt.Fprintln(out, "verified")
	}
}
