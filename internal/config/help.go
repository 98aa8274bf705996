package config

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

// MountHelp describes the few flags and variables that matter.
func MountHelp() string {
	var flags, variables strings.Builder
	for _, o := range table {
		switch {
		case !o.common:
		case o.flags != "":
			fmt.Fprintf(&flags, "  --%s\t%s\n", o.withArg(o.flags), o.note)
		case o.fuse != "":
			fmt.Fprintf(&flags, "  -o %s\t%s\n", o.withArg(o.fuse), o.note)
		default:
			fmt.Fprintf(&variables, "  %s\t%s\n", o.env, o.note)
		}
	}
	var help strings.Builder
	w := tabwriter.NewWriter(&help, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "Flags:\n%s\nVariables:\n%s", &flags, &variables)
	_ = w.Flush() // a Builder takes every write
	return help.String()
}

// withArg spells the first of names with its value.
func (o *option) withArg(names string) string {
	name, _, _ := strings.Cut(names, " ")
	if o.isSwitch() {
		return name
	}
	return name + "=" + o.arg
}
