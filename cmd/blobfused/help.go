package main

import (
	"context"
	"fmt"
)

const helpFooter = `
To start:
  export AZURE_STORAGE_ACCOUNT=NAME AZURE_STORAGE_ACCESS_KEY=KEY
  blobfused mount DIR --container-name=NAME

"blobfused help COMMAND" describes a command, and "man blobfused" all of them.
`

func runHelp(ctx context.Context, args []string) error {
	if len(args) > 0 && args[0] != "help" && args[0] != "--help" && args[0] != "-h" {
		return dispatch(ctx, []string{args[0], "--help"})
	}
	fmt.Print("blobfused mounts Azure Blob Storage containers.\n\nUsage: blobfused COMMAND [arguments]\n\n")
	for _, c := range commands {
		if !c.hidden {
			fmt.Printf("  %-11s %s\n", c.name, c.summary)
		}
	}
	fmt.Print(helpFooter)
	return nil
}

func visibleCommands() []string {
	var names []string
	for _, c := range commands {
		if !c.hidden {
			names = append(names, c.name)
		}
	}
	return names
}
