package keeper

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"blobfused/internal/config"
	"blobfused/internal/fuseconn"
)

// places are the folders that the supervisor would use for a new mount. If one
// were inside a mount, the worker would wait for itself.
type places struct {
	cacheRoot, defaultRoot, stateDir, runDir string
}

// resolvePlaces also refuses a cache inside any supervisor's mount.
func (k *Keeper) resolvePlaces(ctx context.Context, c config.Mount) (places, error) {
	s := k.settings
	p := &places{cmp.Or(c.CacheRoot, s.CacheRoot), s.CacheRoot, s.StateDir, s.RunDir}
	if err := k.guard(ctx, func() error {
		entries, err := fuseconn.Mounts()
		for range 2 { // first as written, which touches nothing
			for _, e := range entries {
				if e.FSType == fuseconn.FSType && config.Within(p.cacheRoot, e.Path) {
					return cacheInMount(p.cacheRoot, e.Path)
				}
			}
			*p = places{resolve(p.cacheRoot), resolve(p.defaultRoot), resolve(p.stateDir), resolve(p.runDir)}
		}
		return err
	}); err != nil {
		return places{}, err
	}
	return *p, nil
}

// resolve follows the symlinks in as much of path as exists.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if dir := filepath.Dir(path); dir != path {
		return filepath.Join(resolve(dir), filepath.Base(path))
	}
	return path
}

// check refuses a mount on path that would overlap the supervisor's folders or
// those of the others. The caller holds Keeper.mu.
func (p places) check(c config.Mount, others []*mount) error {
	path := c.Path
	for _, dir := range []string{p.stateDir, p.runDir} {
		if config.Within(dir, path) {
			return fmt.Errorf("the supervisor's folder %s is inside it; choose another directory", dir)
		}
	}
	// A pod's tmppath may be all of /mnt, so there only our own folders are the cache.
	whole := map[string]bool{p.cacheRoot: c.Pod == nil}
	whole[p.defaultRoot] = true
	for _, m := range others {
		if m.phase <= live && config.Within(p.cacheRoot, m.path) {
			return cacheInMount(p.cacheRoot, m.path)
		}
		whole[m.cacheRoot] = whole[m.cacheRoot] || c.Pod == nil && m.config.Pod == nil
	}
	for root, all := range whole {
		if config.Within(root, path) {
			return cacheInMount(root, path)
		}
		if all && config.Within(path, root) || strings.HasPrefix(path, filepath.Join(root, programName+"-")) {
			return fmt.Errorf("it is inside the cache folder %s; choose another directory or --tmp-path", root)
		}
	}
	return nil
}

func cacheInMount(root, path string) error {
	return fmt.Errorf("the cache folder %s is inside the mount %s; choose another --tmp-path", root, path)
}
