// Bench runs the same workloads on blobfused and on each installed peer, checks
// the bytes, and reports the figures as a table, as JSON and as a chart.
//
// Every run gets a new server process and an empty cache. Systems take turns
// within each round, so that a slow minute on the machine costs them all alike.
// docs/performance.md has the method.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"
)

type options struct {
	workloads, systems           []string
	runs                         int
	scale                        scale
	timeout                      time.Duration
	blobfused, blobfuse2, rclone string
	account, everyRun            bool
	out, docs                    string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parse(args []string, usage io.Writer) (options, error) {
	var o options
	flags := pflag.NewFlagSet("bench", pflag.ContinueOnError)
	flags.SetOutput(usage)
	flags.SortFlags = false
	flags.StringSliceVarP(&o.workloads, "workloads", "w", nil, "some of "+strings.Join(workloadNames(), ", ")+" (default all)")
	flags.StringSliceVarP(&o.systems, "systems", "s", nil, "some of "+strings.Join(systemNames, ", ")+" (default all that are installed)")
	flags.IntVarP(&o.runs, "runs", "n", 3, "runs of each workload on each system")
	flags.BoolVar(&o.everyRun, "every-run", false, "give all its runs, in full, even to a peer that is far behind another")
	flags.Float64Var((*float64)(&o.scale), "scale", 1, "multiply every size or count by this")
	flags.DurationVar(&o.timeout, "timeout", 2*time.Minute, "the limit on one run, multiplied by a scale above 1")
	flags.StringVar(&o.blobfused, "blobfused", "bin/blobfused", "the program to measure")
	flags.StringVar(&o.blobfuse2, "blobfuse2", "", "path of blobfuse2 (default from PATH)")
	flags.StringVar(&o.rclone, "rclone", "", "path of rclone (default from PATH)")
	flags.BoolVar(&o.account, "account", false, "use the account in AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_ACCESS_KEY, which is billed, instead of Azurite")
	flags.StringVar(&o.out, "out", "dist/bench", "folder for results.md, results.json and results.svg")
	flags.StringVar(&o.docs, "docs", "", "also put the tables into this page, and the chart beside it")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; see --help", flags.Arg(0))
	case o.runs < 1:
		return o, errors.New("--runs must be at least 1")
	case o.timeout <= 0:
		return o, errors.New("--timeout must be positive")
	case o.scale >= 0.01 && o.scale <= 100:
		o.timeout = time.Duration(float64(o.timeout) * max(1, float64(o.scale)))
	default:
		return o, errors.New("--scale must be between 0.01 and 100")
	}
	return o, errors.Join(checkNames("workload", o.workloads, workloadNames()), checkNames("system", o.systems, systemNames))
}

func checkNames(what string, given, known []string) error {
	for _, name := range given {
		if !slices.Contains(known, name) {
			return fmt.Errorf("there is no %s %q; choose from %s", what, name, strings.Join(known, ", "))
		}
	}
	return nil
}

func run(ctx context.Context, args []string, stdout, progress io.Writer) error {
	o, err := parse(args, progress)
	if err != nil {
		return err
	}
	systems, err := findSystems(ctx, o, progress)
	if err != nil {
		return err
	}
	chosen := slices.DeleteFunc(workloads(o.scale), func(w workload) bool {
		return len(o.workloads) > 0 && !slices.Contains(o.workloads, w.name)
	})
	r := newReport(o, systems)
	for i, w := range chosen {
		_, _ = fmt.Fprintf(progress, "[%d/%d] %s: %s\n", i+1, len(chosen), w.name, w.title)
		results, err := measure(ctx, o, w, systems, progress)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		r.Workloads = append(r.Workloads, compare(w, results))
	}
	if _, err := fmt.Fprint(stdout, "\n", r.markdown()); err != nil {
		return err
	}
	if err := r.save(o.out); err != nil {
		return err
	}
	if err := r.ownFailures(); err != nil || o.docs == "" {
		return err
	}
	return r.publish(o.docs)
}
