package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Validate refuses a mount that cannot be served. It touches no file.
func (m Mount) Validate() error {
	if !filepath.IsAbs(m.Path) || m.Path != filepath.Clean(m.Path) || m.Path == "/" {
		return errors.New("the mount point must be an absolute path other than /")
	}
	if m.Container == "" {
		return errors.New("no container: pass --container-name, or name it in the config file")
	}
	if _, err := parseContainer(m.Container); err != nil {
		return fmt.Errorf("container: %w", err)
	}
	if !accountName.MatchString(m.Account) {
		return ErrNoAccount
	}
	if _, err := parseEndpoint(m.Endpoint); err != nil {
		return fmt.Errorf("endpoint: %w", err)
	}
	if _, err := parseSubdirectory(m.Subdirectory); err != nil {
		return fmt.Errorf("subdirectory: %w", err)
	}
	if m.Timeout < 0 || m.AttrTimeout < 0 || m.EntryTimeout < 0 || m.ExclusiveWait < 0 || m.CacheSize < 0 {
		return errors.New("a timeout or a size is negative")
	}
	if m.CacheRoot != "" && !filepath.IsAbs(m.CacheRoot) {
		return errors.New("the cache path must be absolute")
	}
	if m.CacheRoot != "" && Within(m.CacheRoot, m.Path) {
		return fmt.Errorf("the cache path %s is inside the mount; choose another --tmp-path", m.CacheRoot)
	}
	return m.Credential.validate()
}

// Within reports whether path is dir or lies below it. Both are clean.
func Within(path, dir string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}

// maxSymlinks is the kernel's own limit.
const maxSymlinks = 40

// MountPoint makes dir absolute and resolves its symlinks. It never asks for the
// attributes of dir itself, which may be a dead mount.
func MountPoint(dir string) (string, error) {
	path, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	for range maxSymlinks {
		var parent, target string
		if parent, err = filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
			path = filepath.Join(parent, filepath.Base(path))
			target, err = os.Readlink(path)
		}
		switch {
		case errors.Is(err, syscall.EINVAL):
			return path, nil
		case errors.Is(err, fs.ErrNotExist):
			return "", fmt.Errorf("create the mount point %s first: %w", dir, fs.ErrNotExist)
		case err != nil:
			return "", err
		case filepath.IsAbs(target):
			path = filepath.Clean(target)
		default:
			path = filepath.Join(parent, target)
		}
	}
	return "", fmt.Errorf("%s: %w", dir, syscall.ELOOP)
}
