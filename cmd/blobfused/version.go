package main

import (
	"context"
	"fmt"
	"runtime"
)

// version is set by the Makefile.
var version = "devel"

func runVersion(context.Context, []string) error {
	fmt.Printf("blobfused version %s (%s, %s)\n", version, runtime.Version(), runtime.GOARCH)
	return nil
}
