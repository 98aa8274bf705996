package main

import (
	"context"
	"fmt"
	"os"

	"blobfused/flexadapter"
	"blobfused/internal/config"
)

const installUsage = `Usage: blobfused install flexvolume --plugin-dir DIR [--binary FILE]

Installs the FlexVolume driver azure/blobfuse, in place of any that is there.
`

func runInstall(_ context.Context, args []string) error {
	flags := newFlags("install")
	pluginDir := flags.String("plugin-dir", "", "kubelet's --volume-plugin-dir")
	binary := flags.String("binary", "", "where kubelet finds blobfused (default: this file)")
	args, err := parseFlags(flags, installUsage, args)
	if err != nil {
		return err
	}
	if len(args) != 1 || args[0] != "flexvolume" || *pluginDir == "" {
		return usageError(flags, "want flexvolume --plugin-dir DIR")
	}
	// Under a broken file, the new driver would fail every mount.
	if _, err := config.LoadSupervisor(); err != nil {
		return err
	}
	if *binary == "" {
		if *binary, err = os.Executable(); err != nil {
			return err
		}
	}
	driver, err := flexadapter.Install(*pluginDir, *binary)
	if err != nil {
		return fmt.Errorf("cannot install the driver: %w", err)
	}
	fmt.Println("installed", driver)
	return nil
}
