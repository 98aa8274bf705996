package config

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// yamlEntry is one leaf of a YAML file.
type yamlEntry struct {
	key   string // lower case, with sections joined by dots
	line  int
	value *yaml.Node // a scalar or a sequence
}

// maxYAMLDepth stops an alias that holds itself.
const maxYAMLDepth = 8

var (
	indentation = regexp.MustCompile(`(?m)^[ \t\x{a0}]*((-|[\w.-]+:)[ \t\x{a0}]+)?`)
	firstIndent = regexp.MustCompile(`(?m)^( {1,8})[\w-]`)
	// quoted matches where the YAML library repeats its input, which may be a secret.
	quoted = regexp.MustCompile("'[^']{3,}'|`[^`]*`|\"[^\"]{3,}\"")
)

// flattenYAML lists the leaves that have a value, in the file's order.
func flattenYAML(text string) ([]yamlEntry, error) {
	// YAML wants plain spaces here. Editors put tabs, and web pages no-break spaces.
	tab := "  "
	if step := firstIndent.FindStringSubmatch(text); step != nil {
		tab = step[1] // so that a tab lines up with the file's own spaces
	}
	text = indentation.ReplaceAllStringFunc(text, strings.NewReplacer("\t", tab, "\u00a0", " ").Replace)

	f := flattener{seen: map[string]yamlEntry{}}
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return f.entries, nil
		}
		if err != nil {
			cause := quoted.ReplaceAllString(strings.TrimPrefix(err.Error(), "yaml: "), "...")
			if !strings.HasPrefix(cause, "line ") && !strings.Contains(cause, "anchor") {
				cause = "line 1: " + cause // the library leaves out only this number
			}
			return nil, fmt.Errorf("%s (check the YAML's indentation and quotes)", cause)
		}
		for _, root := range document.Content {
			if err := f.walk(root, "", root.Line, 0); err != nil {
				return nil, err
			}
		}
	}
}

type flattener struct {
	entries []yamlEntry
	seen    map[string]yamlEntry
	nodes   int
}

func (f *flattener) walk(n *yaml.Node, key string, line, depth int) error {
	if f.nodes++; f.nodes > maxSettings || depth > maxYAMLDepth {
		return fmt.Errorf("line %d: more than %d settings or %d levels", line, maxSettings, maxYAMLDepth)
	}
	switch {
	case n.Kind == yaml.AliasNode:
		return f.walk(n.Alias, key, line, depth+1)
	case n.Kind == yaml.MappingNode:
		for i := 0; i+1 < len(n.Content); i += 2 {
			name, child := n.Content[i], key
			if name.Tag != "!!merge" {
				child = strings.TrimPrefix(key+"."+strings.ToLower(name.Value), ".")
			}
			if err := f.walk(n.Content[i+1], child, name.Line, depth+1); err != nil {
				return err
			}
		}
		return nil
	case n.Tag == "!!null":
		return nil
	case key == "":
		return fmt.Errorf("line %d: want \"name: value\"", line)
	}
	if first, ok := f.seen[key]; ok && !sameValue(first.value, n) {
		return fmt.Errorf("line %d: repeats the setting of line %d with another value; remove one", line, first.line)
	}
	f.seen[key] = yamlEntry{key, line, n}
	f.entries = append(f.entries, f.seen[key])
	return nil
}

func sameValue(a, b *yaml.Node) bool {
	return a.Value == b.Value && slices.EqualFunc(a.Content, b.Content, sameValue)
}

// yamlText is a scalar as it was typed, so that 007 and no stay what they are.
func yamlText(n *yaml.Node) string {
	if n.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0 {
		return n.Value
	}
	return unquote(n.Value)
}

// yamlItems reads a list, or one value as a list of one.
func yamlItems(n *yaml.Node) ([]string, error) {
	if n.Kind == yaml.ScalarNode {
		return []string{yamlText(n)}, nil
	}
	items := []string{}
	for _, item := range n.Content {
		if item.Kind != yaml.ScalarNode {
			return nil, errors.New("want a list of plain values")
		}
		items = append(items, yamlText(item))
	}
	return items, nil
}
