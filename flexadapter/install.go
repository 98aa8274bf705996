package flexadapter

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"blobfused/internal/config"
)

// DriverDir is the folder in which kubelet looks for the driver azure/blobfuse.
const DriverDir = "azure~blobfuse"

// driverScript names the binary instead of being a copy of it, so that one rename
// updates the driver and the supervisor alike. It answers init by itself, for a
// controller manager that sees this folder and not the binary.
//
// It also answers for a binary that dies or cannot start, or kubelet would log the
// Secret. So it outlives the SIGTERM that systemd sends to all of kubelet's cgroup.
const driverScript = `#!/bin/sh
# The FlexVolume driver azure/blobfuse, written by "blobfused install flexvolume".
binary=%s
%sif [ "$1" = init ]; then
	printf '%%s\n' %s
elif [ -f "$binary" ] && [ -x "$binary" ]; then
	exec 2>/dev/null
	trap : TERM INT HUP
	reply=$("$binary" flexvolume "$@") || reply=%s
	printf '%%s\n' "$reply"
else
	printf '%%s\n' %s
fi
`

// Install puts the driver under pluginDir, and returns its path. The driver runs
// binary, with the supervisor that this process's environment chooses unless
// kubelet's chooses another.
func Install(pluginDir, binary string) (string, error) {
	if !filepath.IsAbs(binary) {
		return "", errors.New("the binary's path must be absolute")
	}
	var defaults strings.Builder
	for _, name := range []string{config.EnvStateDir, config.EnvConfig} {
		if value := os.Getenv(name); value != "" {
			value, err := filepath.Abs(value)
			if err != nil {
				return "", err
			}
			fmt.Fprintf(&defaults, "[ -n \"$%[1]s\" ] || export %[1]s=%[2]s\n", name, shellQuote(value))
		}
	}
	missing := failure(fmt.Errorf("%s is missing on this node; install it again", binary))
	died := failure(fmt.Errorf("%s was killed or cannot run; if this repeats, try it on the node", binary))
	script := fmt.Sprintf(driverScript, shellQuote(binary), &defaults, quoteReply(initReply), quoteReply(died), quoteReply(missing))

	path := filepath.Join(pluginDir, DriverDir, "blobfuse")
	return path, replaceFile(path, script)
}

func shellQuote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

func quoteReply(r reply) string {
	text, _ := json.Marshal(r) // strings and booleans always encode
	return shellQuote(string(text))
}

// replaceFile writes a dot-file, which kubelet ignores, and renames it.
func replaceFile(path, text string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".blobfuse-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.WriteString(text)
	if err := errors.Join(err, f.Chmod(0o755), f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}
