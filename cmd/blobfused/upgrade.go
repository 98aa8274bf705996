package main

import (
	"context"
	"fmt"
	"path/filepath"
)

const upgradeUsage = `Usage: blobfused upgrade [--binary FILE]

Moves the running supervisor to the file now at the path that it started from, and
reads its settings again. Mounts and open files go on. If the new binary does not
start, the old one keeps serving.
`

func runUpgrade(ctx context.Context, args []string) error {
	flags := newFlags("upgrade")
	binary := flags.String("binary", "", "move to this `FILE` instead, now and in later upgrades")
	err := parseOnlyFlags(flags, upgradeUsage, args)
	if err == nil && *binary != "" {
		*binary, err = filepath.Abs(*binary)
	}
	if err != nil {
		return err
	}
	client, err := dial(ctx)
	if err != nil {
		return err
	}
	status, err := client.Upgrade(ctx, *binary)
	if err == nil {
		fmt.Printf("The supervisor now runs %s, version %s.\n", status.Binary, status.Version)
	}
	return err
}
