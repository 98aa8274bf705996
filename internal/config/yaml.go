package config

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// yamlEntry is one leaf of a YAML file.
type yamlEntry struct {
	key   string // lower case, with sections joined by dots
	line  int
	value *yaml.Node // a scalar or a sequence
}

// Aliases can make a small file expand without end.
const (
	maxYAMLNodes = 10000
	maxYAMLDepth = 8
)

var (
	indentation = regexp.MustCompile(`(?m)^[ \t\x{a0}]+|:[\t\x{a0}]`)
	// quoted matches where the YAML library repeats its input, which may be a secret.
	quoted = regexp.MustCompile("'[^']{3,}'|`[^`]*`|\"[^\"]{3,}\"")
)

// flattenYAML lists the leaves that have a value, in the file's order.
func flattenYAML(text string) ([]yamlEntry, error) {
	// YAML wants plain spaces here. Editors put tabs, and web pages no-break spaces.
	text = indentation.ReplaceAllStringFunc(text, strings.NewReplacer("\t", "    ", "\u00a0", " ").Replace)

	f := flattener{lines: map[string]int{}}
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
	lines   map[string]int // where each key was set
	nodes   int
}

func (f *flattener) walk(n *yaml.Node, key string, line, depth int) error {
	if f.nodes++; f.nodes > maxYAMLNodes || depth > maxYAMLDepth {
		return fmt.Errorf("line %d: more than %d settings or %d levels", line, maxYAMLNodes, maxYAMLDepth)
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
	if first, ok := f.lines[key]; ok {
		return fmt.Errorf("line %d: repeats the setting of line %d; remove one", line, first)
	}
	f.lines[key] = line
	f.entries = append(f.entries, yamlEntry{key, line, n})
	return nil
}

// yamlItems reads a list, or one value as a list of one.
func yamlItems(n *yaml.Node) ([]string, error) {
	if n.Kind == yaml.ScalarNode {
		return []string{n.Value}, nil
	}
	items := []string{}
	for _, item := range n.Content {
		if item.Kind != yaml.ScalarNode {
			return nil, errors.New("want a list of plain values")
		}
		items = append(items, item.Value)
	}
	return items, nil
}
