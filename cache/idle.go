package cache

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// idleCache is a cache with no mount and no journal. Its extents are not in
// memory, so it gives up its room all at once.
type idleCache struct {
	name  string
	place Place
	fsid  unix.Fsid
}

func (d *Disk) markIdle(p Place) {
	name := d.folderName(p)
	var st unix.Statfs_t
	if unix.Statfs(filepath.Join(p.Root, name), &st) != nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.idle = slices.DeleteFunc(d.idle, func(c idleCache) bool { return c.name == name })
	d.idle = append(d.idle, idleCache{name, p, st.Fsid})
}

// vacateIdle empties the longest idle cache on a file system, if there is one.
func (d *Disk) vacateIdle(fsid unix.Fsid) bool {
	oldest := func() int { return slices.IndexFunc(d.idle, func(c idleCache) bool { return c.fsid == fsid }) }
	d.mu.Lock()
	none := oldest() < 0
	d.mu.Unlock()
	if none {
		return false
	}
	// The entry stays until the room is free, so that other writers wait for it.
	d.opening.Lock()
	defer d.opening.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if i := oldest(); i >= 0 {
		if c := d.idle[i]; d.containers[c.name] == nil {
			d.mu.Unlock()
			d.vacate(c.place)
			d.mu.Lock()
		}
		d.idle = slices.Delete(d.idle, i, i+1)
	}
	return true
}

// vacate removes the clean bytes of a cache that is not loaded from that place.
func (d *Disk) vacate(p Place) {
	path := filepath.Join(p.Root, d.folderName(p))
	if _, err := os.Lstat(path); err != nil {
		return
	}
	c := newContainer(d, p)
	defer c.clean.Close()
	if c.clean.Make() != nil {
		return
	}
	names, _ := c.clean.Names()
	for _, name := range names {
		c.clean.Remove(name)
	}
	for _, sub := range []string{cleanFolder, draftsFolder, ""} {
		_ = os.Remove(filepath.Join(path, sub)) // only if empty
	}
}
