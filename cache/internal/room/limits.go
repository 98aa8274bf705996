package room

import "errors"

// The limits that can refuse a request. Each says what would raise it.
var (
	ErrSize    = errors.New("the container's --cache-size-mb is used up; to raise it, first unmount the container everywhere on this machine")
	ErrLowDisk = errors.New("a volume's --cache-size-mb is a hard limit while less than volumes.min-free-percent of the disk is free; raise it, or free the disk")
	ErrCeiling = errors.New("the supervisor's cache-size-mb is used up; raise it, or take it out of the settings file")
	ErrTotal   = errors.New("the supervisor's cache-total-mb is used up; raise it")
	ErrDisk    = errors.New("the disk is nearly full; free it")
)

const (
	// A mount's drafts leave a seventh of their own size for its neighbours, up to
	// maxReserve. That is room for eight whole blocks, with which a file of any
	// length can be written.
	reserveShare = 7
	maxReserve   = 64 << 20
	// evictForInode is how many bytes are evicted in the hope of freeing an inode.
	evictForInode = 1 << 20
)

// request is a wish to grow. Its bytes are in the cache's figures already, so
// that two requests at once cannot both take the last room, but not on the disk.
type request struct {
	cache        *Cache
	writer       *Account // nil if it is for cached bytes
	bytes, files int64
	desperate    bool // the write fails if this is refused, so even pinned files give way
}

func (r request) reserve() int64 {
	if r.writer == nil {
		return 0
	}
	return min(r.writer.used.Load()/reserveShare, maxReserve)
}

// shortage is a limit that a request would break.
type shortage struct {
	limit error
	among []*Cache // the caches that share it
	lack  int64    // how many cached bytes must go; 0 if only the drafts are too large
}

// short returns the shortage under one limit, or nil if there is none. left is what
// the limit has to spare after the request, and may be negative. reserve is how
// much a writer must leave to its neighbours, counting what they could evict.
func short(limit error, among func() []*Cache, left, reserve int64) *shortage {
	if left >= reserve {
		return nil
	}
	s := &shortage{limit: limit, among: among(), lack: max(0, -left)}
	for _, c := range s.among {
		left += c.cached()
	}
	if s.lack == 0 && left >= reserve { // a neighbour can evict to get it
		return nil
	}
	return s
}

// bound returns the limit on the cache and its drafts together, or a nil error if there is none.
func (c *Cache) bound(s Space) (int64, error) {
	t, l := c.Terms(), c.ledger.limits.Load()
	switch {
	case t.Hard:
		return t.Size, ErrSize
	case t.Volume && s.Free < l.minFree(s):
		return t.Size, ErrLowDisk
	case l.Ceiling > 0:
		return max(t.Size, l.Ceiling), ErrCeiling
	}
	return 0, nil
}

// shortage returns the first limit that r would break.
func (r request) shortage(space Space) *shortage {
	c, l := r.cache, r.cache.ledger
	alone := func() []*Cache { return []*Cache{c} }
	if r.writer == nil {
		if lack := c.cached() - c.Terms().Size; lack > 0 {
			return &shortage{ErrSize, alone(), lack}
		}
	}
	if size, limit := c.bound(space); limit != nil {
		reserve := r.reserve()
		if len(c.mounts()) < 2 {
			reserve = 0
		}
		if s := short(limit, alone, size-c.used(), reserve); s != nil {
			return s
		}
	}
	if left := l.limits.Load().Total; left > 0 {
		for _, other := range l.all() {
			left -= other.used()
		}
		if s := short(ErrTotal, l.all, left, r.reserve()); s != nil {
			return s
		}
	}
	if space.Size == 0 {
		return nil // the write itself will say what is wrong
	}
	if r.files > 0 && space.lacksFiles() {
		return &shortage{ErrDisk, c.sameDisk(), evictForInode}
	}
	return short(ErrDisk, c.sameDisk, space.Free-space.floor(), r.reserve())
}

// grant makes others give way until r fits, or returns the limit that refuses it.
func (r request) grant() error {
	c, l := r.cache, r.cache.ledger
	for {
		space := c.spaceAfter(r)
		if lack := l.limits.Load().minFree(space) - space.Free; lack > 0 && space.Size > 0 {
			low := shortage{ErrLowDisk, c.volumesOnDisk(), lack}
			if low.relieve(request{cache: c}) || evictFrom(low.among, lack, true) {
				c.measure()
				continue
			}
			if r.writer == nil && r.bytes > 0 && c.Terms().Volume {
				return ErrLowDisk
			}
		}
		s := r.shortage(space)
		if s == nil {
			l.grantedBytes.Add(r.bytes)
			l.grantedFiles.Add(r.files)
			return nil
		}
		if !s.relieve(r) {
			return s.limit
		}
	}
}

// Take adds bytes to the account if room can be made for them and for so many new
// files. A caller is desperate if no upload is left that could make room.
func (a *Account) Take(bytes, files int64, desperate bool) error {
	a.Add(bytes)
	err := request{a.cache, a, bytes, files, desperate}.grant()
	if err != nil {
		a.Add(-bytes)
	}
	return err
}

// Grow makes room for more cached bytes, in so many new files. One goroutine at a time may call it.
func (c *Cache) Grow(bytes, files int64) error {
	c.expect(c.holder.Cached() + bytes)
	err := request{cache: c, bytes: bytes, files: files}.grant()
	if err != nil {
		c.expect(0)
	}
	return err
}

// Trim evicts what the limits no longer allow, as after a change of terms, or when
// another program has filled the disk.
func (c *Cache) Trim() {
	_ = request{cache: c}.grant() // drafts and pinned files may keep it over a limit
}

// TrimVolumes trims the caches that must give way to other programs.
func (l *Ledger) TrimVolumes() {
	for _, c := range l.all() {
		if c.Terms().Volume && c.holder.Cached() > 0 {
			c.Trim()
		}
	}
}

// Capacity is the most that the cached bytes could grow to, if all that is not
// pinned elsewhere gave way.
func (c *Cache) Capacity() int64 {
	t, l, space := c.Terms(), c.ledger.limits.Load(), c.spaceAfter(request{})
	// within adds what the caches could free to the room that a limit has left.
	within := func(left int64, among []*Cache) int64 {
		for _, other := range among {
			if left += other.holder.Cached(); other != c {
				left -= min(other.holder.Pinned(), other.holder.Cached())
			}
		}
		return left
	}
	capacity := t.Size
	if size, limit := c.bound(space); limit != nil {
		capacity = min(capacity, size-c.Drafts())
	}
	if left := l.Total; left > 0 {
		for _, other := range c.ledger.all() {
			left -= other.holder.Cached() + other.Drafts()
		}
		capacity = min(capacity, within(left, c.ledger.all()))
	}
	if space.Size > 0 {
		capacity = min(capacity, within(space.Free-space.floor(), c.sameDisk()))
	}
	if space.Size > 0 && t.Volume {
		capacity = min(capacity, within(space.Free-l.minFree(space), c.volumesOnDisk()))
	}
	return max(capacity, 0)
}

// Outlook is about how much room the account can count on, whatever its
// neighbours do with what they hold. It makes no system call, and so goes
// by the free space that the last request found.
func (a *Account) Outlook() int64 {
	c, l := a.cache, a.cache.ledger
	m := l.estimate(c.lastMeasured())
	own, room := a.used.Load(), c.Terms().Size
	if size, limit := c.bound(m); limit != nil {
		room = min(room, size-c.Drafts()+own)
	}
	if left := l.limits.Load().Total; left > 0 {
		for _, other := range l.all() {
			left -= other.Drafts()
		}
		room = min(room, left+own)
	}
	if left := m.Free - m.floor() + own; m.Size > 0 && left < room {
		for _, other := range c.sameDisk() {
			left += other.cached()
		}
		room = min(room, left)
	}
	return room
}
