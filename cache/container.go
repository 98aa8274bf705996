package cache

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/room"
	"blobfused/cache/internal/sched"
	"blobfused/cache/internal/store"
)

const (
	// The folders' names carry the version of their layout.
	cleanFolder    = "clean2"
	oldCleanFolder = "clean1" // one file for each request; it is deleted
	draftsFolder   = "drafts1"

	// reportEvery paces the reports of a disk that keeps failing.
	reportEvery = 10 * time.Second
)

// Container is the cache of one container.
type Container struct {
	disk          *Disk
	place         Place // but for Limit
	clean, drafts *folder.Folder
	store         *store.Store // in clean
	room          *room.Cache
	unowned       *room.Account // of the drafts that have no mount
	users         int           // guarded by Disk.opening

	limit        atomic.Int64
	hits, misses atomic.Int64
	files        atomic.Int64 // of the drafts
	pageOuts     atomic.Int64 // calls to advise that are under way
	transfers    atomic.Int64 // whose end may make room

	// speed is that of one connection. The mounts share it, since a mount that
	// reads what another downloads has no requests of its own to time.
	speed sched.Speed

	mu          sync.Mutex
	transferred chan struct{} // closed when a transfer ends; nil if nobody waits
	views       map[*View]struct{}
	reported    time.Time
	journals    map[string]*Draft
	renames     map[string]*Rename
}

func newContainer(d *Disk, p Place) *Container {
	c := &Container{
		disk: d, place: p,
		clean:    folder.New(p.Root, d.folderName(p), cleanFolder, p.Untrusted),
		drafts:   folder.New(p.Root, d.folderName(p), draftsFolder, p.Untrusted),
		views:    map[*View]struct{}{},
		journals: map[string]*Draft{},
	}
	c.limit.Store(p.Limit)
	return c
}

// load opens the store even if it fails, since a resumed mount must be served.
func (c *Container) load() error {
	draftsErr := c.drafts.Make()
	c.disk.removeFolder(c.place, oldCleanFolder)
	cleanErr := c.clean.Make()
	c.store = store.Open(c.clean, store.Options{Room: c.roomForClean, Report: c.report})
	c.room = c.disk.room.Add(cleanBytes{c}, c.place.terms())
	c.unowned = c.room.Unowned()
	if draftsErr == nil {
		draftsErr = c.loadDrafts()
	}
	return cmp.Or(draftsErr, cleanErr)
}

// report tells the container's mounts of a fault in the store.
func (c *Container) report(err error) {
	c.mu.Lock()
	views, due := slices.Collect(maps.Keys(c.views)), time.Since(c.reported) > reportEvery
	if due {
		c.reported = time.Now()
	}
	c.mu.Unlock()
	if !due {
		return
	}
	if len(views) == 0 {
		c.disk.log.Warn("the cache has a fault", "container", c.place.Container, "error", err)
	}
	for _, v := range views {
		v.report(err)
	}
}

func (c *Container) allDrafts() []*Draft {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.journals))
}

// Usage describes a cache. Place.Root is the private folder itself.
type Usage struct {
	Place
	Used, Hits, Misses int64 // bytes
	Pinned             int64 // the part of Used that pinned files take
}

// Usage reports the cache's size and how well it serves reads.
func (c *Container) Usage() Usage {
	u := Usage{Place: c.place, Used: c.room.Drafts() + c.store.Size(), Hits: c.hits.Load(), Misses: c.misses.Load()}
	u.Pinned = min(c.store.Pinned(), u.Used)
	u.HardLimit = c.room.Terms().Hard
	u.Root, u.Limit = filepath.Dir(c.clean.Path()), c.limit.Load()
	return u
}
