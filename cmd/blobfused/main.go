// Command blobfused mounts Azure Blob Storage containers. It is the commands
// that people and kubelet run, and the supervisor that those start.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"blobfused/internal/config"
	"blobfused/internal/control"
	"blobfused/internal/keeper"
)

type command struct {
	name, summary string
	run           func(ctx context.Context, args []string) error
	hidden        bool
}

// commands is filled in init, as help and completion refer back to it.
var commands []command

func init() {
	commands = []command{
		{name: "mount", summary: "mount a container on a directory", run: runMount},
		{name: "unmount", summary: "unmount a directory, or all of them", run: runUnmount},
		{name: "status", summary: "show the mounts, their caches and their uploads", run: runStatus},
		{name: "warm", summary: "fill the cache with files of a mount", run: runWarm},
		{name: "recover", summary: "list, export, retry or discard what was not uploaded", run: runRecover},
		{name: "doctor", summary: "check this machine and a mount's settings", run: runDoctor},
		{name: "serve", summary: "run the supervisor in the foreground", run: runServe},
		{name: "upgrade", summary: "move the supervisor to the binary now on disk, keeping its mounts", run: runUpgrade},
		{name: "install", summary: "install the FlexVolume driver", run: runInstall},
		{name: "flexvolume", summary: "answer a call from kubelet", run: runFlexvolume},
		{name: "completion", summary: "print a shell's completion script", run: runCompletion},
		{name: "version", summary: "print the version", run: runVersion},
		{name: "help", summary: "show this list, or a command's help", run: runHelp},
		{name: keeper.WorkerCommand, run: runWorker, hidden: true},
		{name: keeper.SyncCommand, run: runSync, hidden: true},
		{name: keeper.AcceptCommand, run: runAccept, hidden: true},
	}
}

func main() {
	restoreHome()
	argv := os.Args
	if len(argv) > 1 && argv[1] == control.ServeUnderAnyName {
		argv = append([]string{"blobfused"}, argv[2:]...)
	}
	if err := dispatch(context.Background(), normalize(argv)); err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "blobfused:", err)
		os.Exit(1)
	}
}

// restoreHome serves an fstab line with the option user: mount(8) removes HOME, and
// mount.fuse3 then sets it to root's. HOME is what finds the user's supervisor.
func restoreHome() {
	if home := os.Getenv("HOME"); os.Geteuid() != 0 && (home == "" || home == "/root") {
		if u, err := user.Current(); err == nil {
			_ = os.Setenv("HOME", u.HomeDir)
		}
	}
}

func dispatch(ctx context.Context, args []string) error {
	i := slices.IndexFunc(commands, func(c command) bool { return c.name == args[0] })
	if i < 0 {
		return config.Unknown("command", args[0], visibleCommands())
	}
	return commands[i].run(ctx, args[1:])
}

// parseFlags returns the arguments that are not flags. Asked for help, it prints
// usage and the flags, and returns pflag.ErrHelp.
func parseFlags(flags *pflag.FlagSet, usage string, args []string) ([]string, error) {
	flags.SetOutput(io.Discard)
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		fmt.Print(usage)
		if flags.HasAvailableFlags() {
			fmt.Print("\n", flags.FlagUsages())
		}
	case err != nil:
		err = usageError(flags, flagProblem(flags, err).Error())
	}
	return flags.Args(), err
}

// flagProblem adds a suggestion to pflag's error for an unknown flag.
func flagProblem(flags *pflag.FlagSet, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	var known []string
	flags.VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			known = append(known, "--"+f.Name)
		}
	})
	return config.Unknown("flag", config.TypedFlag(unknown), known)
}

func newFlags(command string) *pflag.FlagSet { return pflag.NewFlagSet(command, pflag.ContinueOnError) }

func usageError(flags *pflag.FlagSet, problem string) error {
	if strings.HasSuffix(problem, "?") {
		return errors.New(problem) // the suggestion is the help
	}
	return fmt.Errorf("%s; see \"blobfused %s --help\"", problem, flags.Name())
}

// parseOnlyFlags is parseFlags for a command that takes nothing else.
func parseOnlyFlags(flags *pflag.FlagSet, usage string, args []string) error {
	rest, err := parseFlags(flags, usage, args)
	if err == nil && len(rest) > 0 {
		return usageError(flags, fmt.Sprintf("unexpected argument %q", rest[0]))
	}
	return err
}
