package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"blobfused/internal/control"
	"blobfused/internal/keeper"
	"blobfused/internal/worker"
)

// runWorker lasts as long as its link to the keeper.
func runWorker(ctx context.Context, _ []string) error {
	// A service manager may signal every process, and the keeper needs this one
	// to finish the uploads.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	nameProcess()
	return control.ServeEngine(ctx, os.NewFile(keeper.WorkerSocket, "link"), func(s control.WorkerStart) control.Engine {
		return worker.New(s.Settings, keeper.WorkerLog(os.Stderr, s.LogLevel))
	})
}
