package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

const completionUsage = `Usage: blobfused completion bash|zsh|fish

Prints a script for that shell to load, as in: source <(blobfused completion bash)
`

// completionScripts ask "completion words" for the candidates, so that they never
// fall behind the binary.
var completionScripts = map[string]string{
	"bash": `_blobfused() {
	local command=
	((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}
	mapfile -t COMPREPLY < <(compgen -W "$("${COMP_WORDS[0]}" completion words ${command:+"$command"})" -- "${COMP_WORDS[COMP_CWORD]}")
	[[ ${COMP_WORDS[COMP_CWORD - 1]} == = || ${COMP_WORDS[COMP_CWORD]} == = ]] && COMPREPLY=()
	[[ ${COMPREPLY[*]} == *= ]] && compopt -o nospace 2>/dev/null || true
}
complete -o default -o plusdirs -F _blobfused blobfused
`,
	"zsh": `_blobfused() {
	local -a candidates
	if ((CURRENT == 2)); then
		candidates=($(blobfused completion words))
	elif ! compset -P '--*='; then
		candidates=($(blobfused completion words $words[2]))
	fi
	compadd -- ${candidates:#*=}
	compadd -S '' -- ${(M)candidates:#*=}
	_files
}
compdef _blobfused blobfused
`,
	"fish": `complete -c blobfused -a '(blobfused completion words (commandline -opc)[2])'
`,
}

var subcommands = map[string][]string{
	"mount":      {"all", "list"},
	"unmount":    {"all"},
	"recover":    {"list", "export", "retry", "discard"},
	"flexvolume": {"init", "mount", "unmount"},
	"install":    {"flexvolume"},
	"completion": {"bash", "zsh", "fish"},
}

func runCompletion(ctx context.Context, args []string) error {
	switch {
	case len(args) == 1 && completionScripts[args[0]] != "":
		fmt.Print(completionScripts[args[0]])
	case len(args) == 1 && args[0] == "words":
		fmt.Println(strings.Join(visibleCommands(), "\n"))
	case len(args) == 2 && args[0] == "words":
		fmt.Println(strings.Join(wordsAfter(ctx, args[1]), "\n"))
	case slices.Contains(args, "-h") || slices.Contains(args, "--help"):
		fmt.Print(completionUsage)
	default:
		return fmt.Errorf("want completion %s", strings.Join(subcommands["completion"], ", "))
	}
	return nil
}

// helpFlag matches a flag where a help text describes it.
var helpFlag = regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[a-z-]+=?)`)

// wordsAfter takes a command's flags from its help.
func wordsAfter(ctx context.Context, command string) []string {
	words := subcommands[command]
	switch {
	case command == "help":
		return visibleCommands()
	case command == "doctor" || !slices.Contains(visibleCommands(), command):
		command = "mount" // a directory comes first in blobfuse's form
	}
	self, _ := os.Executable()
	help, _ := exec.CommandContext(ctx, self, command, "--help").CombinedOutput() // no help, no flags
	for _, match := range helpFlag.FindAllSubmatch(help, -1) {
		words = append(words, string(match[1]))
	}
	return words
}
