package config

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// ErrHelp is what Parse returns for -h and --help.
var ErrHelp = pflag.ErrHelp

// maxArgs is more than every option given once.
const maxArgs = 512

// flagValue lets pflag report each occurrence of a flag, in order.
type flagValue func(string)

func (f flagValue) Set(value string) error { f(value); return nil }
func (flagValue) String() string           { return "" }
func (flagValue) Type() string             { return "string" }

func parseFlags(args []string) (found []assignment, rest []string, err error) {
	if len(args) > maxArgs {
		return nil, nil, fmt.Errorf("more than %d arguments", maxArgs)
	}
	set := pflag.NewFlagSet("mount", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.Usage = func() {}
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName { return pflag.NormalizedName(fold(name)) })

	for i := range table {
		o := &table[i]
		short := o.short
		names := strings.Fields(o.flags)
		if len(names) == 0 && short != "" {
			names = []string{short} // pflag has no flag without a long name
		}
		for _, name := range names {
			flag := set.VarPF(flagValue(func(value string) {
				found = append(found, assignment{option: o, name: "--" + name, value: value})
			}), name, short, "")
			if o.isSwitch() {
				flag.NoOptDefVal = "true"
			}
			short = ""
		}
	}
	var listErr error // kept from pflag, which would quote the whole list
	set.VarP(flagValue(func(list string) {
		options, err := parseFuseOptions(list)
		found, listErr = append(found, options...), errors.Join(listErr, err)
	}), "o", "o", "")

	if err := set.Parse(args); err != nil {
		return nil, nil, flagError(err)
	}
	for _, a := range found {
		if strings.HasPrefix(a.value, "--") { // as in --tmp-path $UNSET --read-only
			return nil, nil, fmt.Errorf("%s needs a value, and is followed by a flag", a)
		}
	}
	for _, arg := range set.Args() {
		if strings.EqualFold(arg, "true") || strings.EqualFold(arg, "false") {
			return nil, nil, fmt.Errorf("a switch takes its value after \"=\", as in --use-https=%s", strings.ToLower(arg))
		}
	}
	return found, set.Args(), listErr
}

// flagError rewords pflag's errors, which repeat their input.
func flagError(err error) error {
	if errors.Is(err, pflag.ErrHelp) {
		return ErrHelp
	}
	if missing, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		name := missing.GetSpecifiedName()
		return fmt.Errorf("%s%s needs a value", strings.Repeat("-", min(len(name), 2)), name)
	}
	notExist, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return errors.New("a flag is malformed; write --name or --name=value")
	}
	name := TypedFlag(notExist)
	if byFuse.find(name) != nil {
		return fmt.Errorf("unknown flag %s; did you mean -o %s?", name, Suggest(name, byFuse.spelt))
	}
	known := make([]string, len(byFlag.spelt))
	for i, flag := range byFlag.spelt {
		known[i] = "--" + flag
	}
	return Unknown("flag", name, known)
}

// TypedFlag is an unknown flag as it was typed, without its value.
func TypedFlag(unknown *pflag.NotExistError) string {
	if shorts, _, _ := strings.Cut(unknown.GetSpecifiedShortnames(), "="); shorts != "" {
		return "-" + shorts
	}
	return "--" + unknown.GetSpecifiedName()
}

// parseFuseOptions reads the list after -o. It may hold any flag too, with or
// without its dashes, as that is the only way to pass one from fstab.
func parseFuseOptions(list string) ([]assignment, error) {
	var found []assignment
	for _, item := range splitOptions(list) {
		name, value, hasValue := strings.Cut(strings.TrimSpace(item), "=")
		if name == "" && !hasValue || strings.HasPrefix(strings.ToLower(name), "x-") {
			continue
		}
		o := byFuse.find(name)
		if o == nil {
			o = byFlag.find(name)
		}
		switch {
		case o == nil:
			return nil, Unknown("-o option", name, slices.Concat(byFuse.spelt, byFlag.spelt))
		case !hasValue && !o.isSwitch():
			return nil, fmt.Errorf("-o %s needs a value", name)
		case !hasValue:
			value = "true"
		}
		found = append(found, assignment{option: o, name: "-o " + name, value: value})
	}
	return found, nil
}

// splitOptions splits at commas, but for those that libfuse's backslash or
// mount(8)'s double quotes protect.
func splitOptions(list string) []string {
	var items []string
	var item strings.Builder
	quoted := false
	for i := 0; i < len(list); i++ {
		switch c := list[i]; {
		case c == '\\' && i+1 < len(list):
			i++
			item.WriteByte(list[i])
		case c == '"':
			quoted = !quoted
		case c == ',' && !quoted:
			items = append(items, item.String())
			item.Reset()
		default:
			item.WriteByte(c)
		}
	}
	return append(items, item.String())
}
