package main

import (
	"context"
	"fmt"
	"os"

	"blobfused/flexadapter"
)

const flexvolumeUsage = `Usage: blobfused flexvolume init | mount DIR JSON | unmount DIR

Answers one call from kubelet with one JSON object, and exits 0 even on a failure.
`

func runFlexvolume(ctx context.Context, args []string) error {
	if len(args) == 1 && (args[0] == "--help" || args[0] == "-h") {
		fmt.Print(flexvolumeUsage)
		return nil
	}
	return flexadapter.Run(ctx, args, os.Stdout)
}
