package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"blobfused/internal/config"
	"blobfused/internal/control"
	"blobfused/internal/keeper"
)

const unmountUsage = `Usage: blobfused unmount DIR... | all

Frees each directory within 10 s, also if it is busy or storage is away. Uploads
that take longer go on in the supervisor.
`

func runUnmount(ctx context.Context, args []string) error {
	flags := newFlags("unmount")
	flags.BoolP("lazy", "z", false, "no effect: a busy mount is always removed")
	flags.Bool("disable-version-check", false, "no effect")
	paths, err := parseFlags(flags, unmountUsage, args)
	if err != nil {
		return err
	} else if len(paths) == 0 || slices.Contains(paths, "") {
		return usageError(flags, "want a directory, or all")
	}
	s, err := config.LocateSupervisor()
	if err != nil {
		return err
	}
	if slices.Equal(paths, []string{"all"}) {
		if paths, err = mountedPaths(ctx, s); err != nil {
			return err
		}
	}

	failures := make([]error, len(paths))
	var all sync.WaitGroup
	for i, path := range paths {
		all.Go(func() { failures[i] = unmountOne(ctx, s, path) })
	}
	all.Wait()
	return errors.Join(failures...)
}

// mountedPaths are the supervisor's, or those that a killed one has left.
func mountedPaths(ctx context.Context, s config.Supervisor) (paths []string, err error) {
	client, err := control.Dial(ctx, s)
	if errors.Is(err, control.ErrNoSupervisor) {
		return keeper.RecordedMounts(s)
	} else if err != nil {
		return nil, err
	}
	return client.Paths(ctx)
}

func unmountOne(ctx context.Context, s config.Supervisor, path string) error {
	result, err := control.UnmountAndReport(ctx, s, path)
	switch {
	case err != nil:
		return fmt.Errorf("cannot unmount %s: %w", path, err)
	case result.Refused != "":
		return fmt.Errorf("%s is unmounted, but not everything was uploaded: %s", path, result.Refused)
	case result.Draining:
		fmt.Fprintf(os.Stderr, "blobfused: %s is unmounted, and its uploads go on; see \"blobfused status\"\n", path)
	}
	return nil
}
