package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/term"

	"blobfused/internal/control"
)

const warmUsage = `Usage: blobfused warm PATH...

Downloads the files at or below each path of a mount into its cache, in parallel.
`

const barWidth = 24

func runWarm(ctx context.Context, args []string) error {
	flags := newFlags("warm")
	paths, err := parseFlags(flags, warmUsage, args)
	if err != nil {
		return err
	} else if len(paths) == 0 {
		return usageError(flags, "want a file or directory in a mount")
	}
	client, err := dial(ctx)
	if err != nil {
		return err
	}
	for _, path := range paths {
		if failure := warm(ctx, client, path); failure != nil {
			err = errors.Join(err, fmt.Errorf("cannot warm %s: %w", path, failure))
		}
	}
	return err
}

func warm(ctx context.Context, client *control.Client, path string) error {
	resolved, err := filepath.Abs(path)
	if err == nil {
		resolved, err = filepath.EvalSymlinks(resolved)
	}
	if err != nil {
		return err
	}
	terminal := term.IsTerminal(int(os.Stderr.Fd()))
	started := time.Now()
	var last control.WarmProgress
	err = client.Warm(ctx, resolved, func(p control.WarmProgress) {
		if last = p; terminal {
			fmt.Fprint(os.Stderr, "\r", progressBar(p), "\x1b[K")
		}
	})
	if terminal {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
	if err == nil {
		fmt.Printf("%s: %d files, %s, in %v\n", printable(path), last.Files, size(last.Bytes), time.Since(started).Round(time.Millisecond))
	}
	return err
}

func progressBar(p control.WarmProgress) string {
	share := 0.0
	if p.TotalBytes > 0 {
		share = min(float64(p.Bytes)/float64(p.TotalBytes), 1)
	}
	return fmt.Sprintf("[%-*s] %3.0f%%  %s of %s, %d of %d files", barWidth, strings.Repeat("#", int(share*barWidth)),
		100*share, size(p.Bytes), size(p.TotalBytes), p.Files, p.TotalFiles)
}
