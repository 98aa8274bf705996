package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/azure"
)

const (
	page = 4096
	// maxFiles bounds the inodes of all caches together, and so the memory of
	// their indexes and the time that a new worker needs to load them.
	maxFiles = 32768
	// The caches leave free a twentieth of their file system's bytes and inodes,
	// up to these amounts.
	floorBytes = 1 << 30
	floorFiles = 10_000
	// roomPatience is how long a writer waits for room while uploads are failing.
	roomPatience = 40 * time.Second
)

// ErrNoSpace means that the cache is full of bytes that cannot be dropped.
var ErrNoSpace = errors.New("no room in the cache")

func pages(n int64) int64 { return (n + page - 1) / page * page }

func (c *Container) resize(limit int64) {
	c.limit.Store(limit)
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.used > limit && c.evictLocked() {
	}
}

// account records that the cache grew or, with negative amounts, shrank.
func (c *Container) account(bytes, files int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.accountLocked(bytes, files)
}

func (c *Container) accountLocked(bytes, files int64) {
	c.used += bytes
	c.files += files
	c.disk.files.Add(files)
	if bytes < 0 || files < 0 {
		c.wakeLocked()
	}
}

func (c *Container) wakeLocked() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// transfer tells waiting writers that room is on its way, until done is called.
func (c *Container) transfer() (done func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.busy--
		c.wakeLocked()
	}
}

func (c *Container) evictLocked() bool {
	coldest := c.lru.Front()
	if coldest != nil {
		c.removeLocked(coldest.Value.(*extent))
	}
	return coldest != nil
}

// tryReserve accounts for new bytes and files if evicting clean ones makes room.
func (c *Container) tryReserve(bytes, files int64) bool {
	for files > 0 && c.disk.files.Load()+files > maxFiles {
		// A cache that is full of kept files must not starve the others.
		if !c.disk.evict(func(*Container) bool { return true }) {
			break
		}
	}
	for {
		fsid, ok := c.aboveFloor(bytes, files)
		if ok {
			break
		}
		sameDisk := func(o *Container) bool {
			st, err := o.clean.Space()
			return err == nil && st.Fsid == fsid
		}
		if !c.disk.vacateIdle(fsid) && !c.disk.evict(sameDisk) {
			return false
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.used+bytes > c.limit.Load() || c.files+files > maxFiles {
		if !c.evictLocked() {
			return false
		}
	}
	c.accountLocked(bytes, files)
	return true
}

func (c *Container) aboveFloor(bytes, files int64) (unix.Fsid, bool) {
	st, err := c.clean.Space()
	if err != nil || st.Blocks == 0 {
		return st.Fsid, true // the write itself will say what is wrong
	}
	promised := c.disk.promisedOn(st.Fsid)
	free := int64(st.Bavail)*st.Bsize - promised.bytes.Load()
	ok := free-bytes >= min(int64(st.Blocks)*st.Bsize/20, floorBytes)
	if files > 0 && st.Files > 0 {
		ok = ok && int64(st.Ffree)-promised.files.Load()-files >= min(int64(st.Files/20), floorFiles)
	}
	return st.Fsid, ok
}

// promise is what downloads have yet to take from a file system.
type promise struct{ bytes, files atomic.Int64 }

func (d *Disk) promisedOn(fsid unix.Fsid) *promise {
	n, ok := d.promised.Load(fsid)
	if !ok {
		n, _ = d.promised.LoadOrStore(fsid, new(promise))
	}
	return n.(*promise)
}

// evict removes one extent from the eligible cache that has the most.
func (d *Disk) evict(eligible func(*Container) bool) bool {
	var victim *Container
	most := 0
	for _, c := range d.Containers() {
		c.mu.Lock()
		n := c.lru.Len()
		c.mu.Unlock()
		if n > most && eligible(c) {
			victim, most = c, n
		}
	}
	if victim == nil {
		return false
	}
	victim.mu.Lock()
	defer victim.mu.Unlock()
	victim.evictLocked()
	return true
}

// reserve is tryReserve for writers: it also drops blocks that are in storage
// already, and waits for as long as a transfer may make room.
func (c *Container) reserve(ctx context.Context, bytes, files int64) error {
	began, stalls := time.Now(), c.stalls.Load()
	for idle := 0; !c.tryReserve(bytes, files); {
		if c.stalls.Load() != stalls && time.Since(began) > roomPatience {
			return fmt.Errorf("the cache is full, and its uploads fail: %w", azure.ErrUnavailable)
		}
		freed, expected := c.shed()
		if freed {
			continue
		}
		c.mu.Lock()
		if c.changed == nil {
			c.changed = make(chan struct{})
		}
		changed, busy := c.changed, c.busy > 0
		c.mu.Unlock()
		// A transfer may have ended since shed looked, so one idle round proves nothing.
		// An expected one gets seconds to start: it may be waiting for this very call.
		if idle++; busy {
			idle = 0
		} else if idle > 2 && !expected || idle > 100 {
			return fmt.Errorf("%w at %s: raise --cache-size-mb, free the disk, or see `blobfused recover`", ErrNoSpace, c.Usage().Root)
		}
		select {
		case <-changed:
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (c *Container) noteStall(err error) {
	if errors.Is(err, azure.ErrUnavailable) {
		c.stalls.Add(1)
	}
}

// shed drops one chunk of a draft. If there is none, it says whether an upload
// can be expected to make room.
func (c *Container) shed() (freed, expected bool) {
	drafts := c.allDrafts()
	sizes := make(map[*Draft]int64, len(drafts))
	for _, d := range drafts {
		sizes[d] = d.State().Size
	}
	slices.SortFunc(drafts, func(a, b *Draft) int { return cmp.Compare(sizes[b], sizes[a]) })
	// A staged chunk cannot be read back. So a large file pays first, and its
	// header, which writers often go back to, and small files only as a last resort.
	for round := range 3 {
		if round == 2 && c.transferring() {
			break
		}
		for _, d := range drafts {
			large := sizes[d] > c.limit.Load()/2
			worth := func(k *chunk) bool {
				return len(k.Dirty) == 0 || k.Block != "" && (round == 1 && large && k.Start > 0 || round == 2)
			}
			if d.drop(worth) {
				return true, false
			}
		}
	}
	for _, d := range drafts {
		expected = d.hurry() || expected
	}
	return false, expected
}

func (c *Container) transferring() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.busy > 0
}
