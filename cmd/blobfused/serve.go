package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"blobfused/internal/control"
	"blobfused/internal/keeper"
)

const serveUsage = `Usage: blobfused serve

Runs the supervisor in the foreground. SIGTERM or SIGINT uploads what was written,
removes every mount and exits. SIGHUP is "blobfused upgrade".
`

func runServe(ctx context.Context, args []string) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	o := keeper.Options{Version: version}
	flags := newFlags("serve")
	flags.BoolVar(&o.Detached, control.DetachedFlag, false, "")
	flags.IntVar(&o.Handover, keeper.HandoverFlag, 0, "")
	if err := errors.Join(flags.MarkHidden(control.DetachedFlag), flags.MarkHidden(keeper.HandoverFlag)); err != nil {
		return err
	}
	if err := parseOnlyFlags(flags, serveUsage, args); err != nil {
		return err
	}
	nameProcess()
	return keeper.Run(ctx, o)
}

// nameProcess corrects what ps shows for a process started through /proc.
func nameProcess() { _ = os.WriteFile("/proc/self/comm", []byte("blobfused"), 0) }
