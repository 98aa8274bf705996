package main

import (
	"strings"
	"testing"
)

func TestMisspeltFlagOfAnyCommandGetsASuggestion(t *testing.T) {
	for line, want := range map[string]string{
		"status --jsn":                    "unknown flag --jsn; did you mean --json?",
		"recover -json":                   "unknown flag -json; did you mean --json?",
		"install flexvolume --plugindr=x": "unknown flag --plugindr; did you mean --plugin-dir?",
		"serve --detachd":                 `unknown flag --detachd; see "blobfused serve --help"`,
	} {
		if err := dispatch(t.Context(), strings.Fields(line)); err == nil || err.Error() != want {
			t.Errorf("%s: got %v, want %s", line, err, want)
		}
	}
}
