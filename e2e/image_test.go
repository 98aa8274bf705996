//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

const imageName = "registry.example/blobfused"

// importImage builds deploy/Containerfile with no container engine, on the
// cluster's own busybox. Files in the folder build stand in for the repository's.
func importImage(tag, build string) error {
	recipe, err := os.ReadFile("../deploy/Containerfile")
	if err != nil {
		return err
	}
	var base []byte
	var copied []entry
	config := map[string]any{"Env": []string{"PATH=/bin"}}
	for line := range strings.Lines(string(recipe)) {
		switch words := strings.Fields(line); {
		case len(words) == 0 || words[0] == "#":
		case line == "FROM busybox:1.37\n":
			base, err = os.ReadFile(filepath.Join(work, "cluster/image/layer.tar"))
		case words[0] == "COPY" && len(words) == 3:
			var e entry
			if e, err = readEntry(filepath.Join(build, words[1]), words[2]); err != nil {
				e, err = readEntry(filepath.Join("..", words[1]), words[2])
			}
			copied = append(copied, e)
		case words[0] == "ENTRYPOINT":
			config["Entrypoint"] = json.RawMessage(strings.Join(words[1:], " "))
		default:
			err = fmt.Errorf("the test cannot build the line %q", line)
		}
		if err != nil {
			return err
		}
	}

	layer, layerErr := archive(copied...)
	digest := func(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }
	description, jsonErr := json.Marshal(map[string]any{
		"architecture": runtime.GOARCH, "os": "linux", "config": config,
		"rootfs": map[string]any{"type": "layers", "diff_ids": []string{digest(base), digest(layer)}},
	})
	manifest := fmt.Appendf(nil, `[{"Config":"config.json","RepoTags":["%s:%s"],"Layers":["base.tar","layer.tar"]}]`, imageName, tag)
	image, err := archive(entry{"manifest.json", 0o644, manifest}, entry{"config.json", 0o644, description},
		entry{"base.tar", 0o644, base}, entry{"layer.tar", 0o644, layer})
	if err := errors.Join(layerErr, jsonErr, err); err != nil {
		return err
	}
	_, err = try(string(image), "ctr", "-n", "k8s.io", "images", "import", "-")
	return err
}

type entry struct {
	name string
	mode os.FileMode
	data []byte
}

func readEntry(from, to string) (entry, error) {
	info, err := os.Stat(from)
	if err != nil {
		return entry{}, err
	}
	data, err := os.ReadFile(from)
	return entry{strings.TrimPrefix(to, "/"), info.Mode().Perm(), data}, err
}

func archive(entries ...entry) ([]byte, error) {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range entries {
		if err := w.WriteHeader(&tar.Header{Name: e.name, Mode: int64(e.mode), Size: int64(len(e.data))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(e.data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return b.Bytes(), err
}
