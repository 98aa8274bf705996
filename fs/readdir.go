package fs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/semaphore"

	"blobfused/azure"
	"blobfused/fs/internal/inode"
	"blobfused/fs/internal/tree"
)

// dots is the number of entries before the first name: "." and "..".
const dots = 2

// listing feeds a directory handle. The handle keeps every name so far, so an
// offset is an index that no change shifts, and a new worker lists again and
// adds the names that the handle lacks.
type listing struct {
	turn *semaphore.Weighted // guards the rest

	cursor *tree.Cursor
	done   bool
	seen   map[string]struct{}
	batch  []tree.Entry // for the handle's last names
}

func (o ops) OpenDir(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return o.serve("opendir", interrupt, &in.InHeader, func(c *call) error {
		c.mu.Lock()
		defer c.unlock()
		n, err := c.nodeLocked()
		if err != nil {
			return err
		}
		if _, named := c.pathLocked(n); !named && !n.Removed {
			return syscall.ESTALE
		}
		out.Fh = c.id()
		c.table.OpenHandle(out.Fh, n, false)
		return nil
	})
}

func (o ops) ReleaseDir(in *fuse.ReleaseIn) { o.release(in.Fh) }

func (o ops) ReadDir(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return o.serve("readdir", interrupt, &in.InHeader, func(c *call) error { return c.readDir(in, out, false) })
}

func (o ops) ReadDirPlus(interrupt <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return o.serve("readdir", interrupt, &in.InHeader, func(c *call) error { return c.readDir(in, out, true) })
}

func (c *call) readDir(in *fuse.ReadIn, out *fuse.DirEntryList, plus bool) error {
	var h *inode.Handle[live]
	var l *listing
	c.locked(func() {
		if h, l = c.table.Handle(in.Fh), c.listings[in.Fh]; h != nil && l == nil {
			l = &listing{turn: semaphore.NewWeighted(1)}
			c.listings[in.Fh] = l
		}
	})
	if h == nil {
		return syscall.EBADF
	}
	if !l.turn.TryAcquire(1) {
		if err := l.turn.Acquire(c, 1); err != nil {
			return err
		}
	}
	defer l.turn.Release(1)
	var prefix string
	_, release, err := c.claim(c, claim{kind: looking}, func() (_ []string, err error) {
		prefix, err = c.prefixLocked(h.Node)
		return []string{prefix}, err
	})
	if err != nil {
		return err
	}
	defer release()
	c.name = prefix
	if in.Offset == 0 { // a rewind sees the directory afresh
		*l = listing{turn: l.turn}
		c.locked(func() { c.table.List(h, 0, nil) })
	}
	if l.cursor != nil && l.cursor.Prefix() != prefix {
		*l = listing{turn: l.turn}
	}
	for next := int64(in.Offset); ; {
		added := 0
		if next < dots+int64(len(h.Names)) && (len(h.Names) > 0 || l.done) {
			c.locked(func() { next, added = c.emitLocked(h, l, prefix, next, out, plus) })
		}
		if added > 0 || l.done {
			return nil
		}
		if err := c.listMore(h, l, prefix); err != nil {
			return err
		}
	}
}

// listMore adds the next page's names to the handle.
func (c *call) listMore(h *inode.Handle[live], l *listing, prefix string) error {
	if l.cursor == nil {
		l.cursor, l.seen = c.tree.List(prefix), make(map[string]struct{}, len(h.Names))
		for _, name := range h.Names {
			l.seen[name] = struct{}{}
		}
	}
	// Files that storage does not have yet are taken before the page, since one
	// that is committed meanwhile would be in neither.
	var unsaved []tree.Entry
	c.locked(func() {
		for n := range c.drafted {
			for n.Parent() != nil && n.Parent() != h.Node {
				n = n.Parent()
			}
			if n.Parent() == h.Node {
				unsaved = append(unsaved, tree.Entry{Name: prefix + n.Name()})
			}
		}
	})
	entries, more, err := l.cursor.Next(c)
	if err != nil {
		return err
	}
	var names []string
	l.batch = l.batch[:0:0]
	add := func(e tree.Entry) {
		segment := e.Name[len(prefix):]
		if _, seen := l.seen[segment]; !seen {
			l.seen[segment] = struct{}{}
			names, l.batch = append(names, segment), append(l.batch, e)
		}
	}
	for _, e := range entries {
		e, known := c.tree.Current(e)
		if !known && !e.Exists() {
			if e, _, err = c.tree.Lookup(c, e.Name); err != nil {
				*l = listing{turn: l.turn}
				return err
			}
		}
		if e.Exists() {
			add(e)
		}
	}
	for _, e := range unsaved {
		add(e)
	}
	l.done = !more
	c.locked(func() { c.table.List(h, len(h.Names), names) })
	return nil
}

// emitLocked fills out from the offset next on, and returns where it stopped.
func (c *call) emitLocked(h *inode.Handle[live], l *listing, prefix string, next int64, out *fuse.DirEntryList, plus bool) (_ int64, added int) {
	for ; next < dots+int64(len(h.Names)); next++ {
		entry := fuse.DirEntry{Name: ".", Mode: syscall.S_IFDIR, Ino: h.Node.Ino, Off: uint64(next + 1)}
		var n *node
		switch i := int(next - dots); {
		case next == 1:
			if entry.Name = ".."; h.Node.Parent() != nil {
				entry.Ino = h.Node.Parent().Ino
			}
		case i >= 0:
			listed := tree.Entry{Name: prefix + h.Names[i]}
			if j := i - (len(h.Names) - len(l.batch)); j >= 0 {
				listed = l.batch[j]
			}
			var exists bool
			if n, exists = c.listedLocked(h.Node, h.Names[i], listed); !exists {
				continue
			}
			entry.Name, _ = azure.DecodeName(h.Names[i])
			if entry.Mode, entry.Ino = 0, tree.Inode(listed.Name, listed.Blob); n != nil {
				entry.Mode, entry.Ino = n.Type, n.Ino
			}
		}
		fitted := false
		if !plus {
			fitted = out.AddDirEntry(entry)
		} else if reply := out.AddDirLookupEntry(entry); reply != nil {
			if fitted = true; n != nil {
				c.giveLocked(n, reply)
			}
		}
		if c.table.Collect(n); !fitted {
			return next, added + 1
		}
		added++
	}
	return next, added
}

// listedLocked returns the node for a name that was listed, or nil if only a
// request could tell, and whether to show the name.
func (c *call) listedLocked(dir *node, segment string, listed tree.Entry) (n *node, exists bool) {
	e, known := c.tree.Current(listed)
	if !known || !listed.Exists() {
		e, known = c.tree.Cached(listed.Name)
	}
	if !known {
		return dir.Child(segment), true
	}
	n = c.bindLocked(dir, segment, e)
	return n, n != nil
}
