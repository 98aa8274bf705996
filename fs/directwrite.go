package fs

// This file holds what a mount needs for handles whose writes bypass the kernel's
// page cache (FOPEN_DIRECT_IO). The kernel then leaves two jobs to us: to keep the
// pages that other handles have cached right, and to honour O_SYNC.

import (
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// flushesBeforeDirectWrite says that the kernel sends and drops the pages that such a write overlaps.
var flushesBeforeDirectWrite = kernelAtLeast(6, 6)

// writesDirect says whether a new handle's writes are to bypass the kernel's cache.
// others is how many handles its file has already.
func (c *call) writesDirect(flags uint32, others int) bool {
	switch {
	case flags&syscall.O_ACCMODE != syscall.O_WRONLY || c.notifier.pageCache() == nil || c.o.wantsWriteCache():
		return false
	case isAppend(flags):
		// Through its cache, the kernel would split a line at the end of a page, and
		// a commit in between would let another machine's line into the middle.
		return true
	}
	// The draft has the bytes in memory already, so the kernel's copy would only double
	// the pages that a large file takes. But a file that is open already may be mapped, as
	// a database is. And the kernel sends a large write in parts, which must not each be a commit.
	return flushesBeforeDirectWrite && others == 0 && flags&syscall.O_DSYNC == 0 && !c.o.Synchronous
}

// directWrite is a write that is under way past the kernel's cache.
type directWrite struct {
	node *node
	off  int64
	data []byte
}

// writeDirect runs write, which puts data in n's draft, for a handle that bypasses the kernel's cache.
func (c *call) writeDirect(n *node, in *fuse.WriteIn, data []byte, write func() error) error {
	w := &directWrite{n, int64(in.Offset), data}
	c.locked(func() { c.directWrites = append(c.directWrites, w) })
	err := write()
	// The kernel may have old pages: it keeps them if it is older than Linux 6.6, and any
	// reader may have fetched one meanwhile. This write holds no page's lock, so it may wait for those.
	pages := c.notifier.pageCache()
	if pages != nil {
		_ = pages.InvalidatePages(n.ID, w.off, int64(len(data))) // it fails only if there are none
	}
	c.locked(func() {
		c.directWrites = slices.DeleteFunc(c.directWrites, func(other *directWrite) bool { return other == w })
	})
	if err != nil || in.Flags&syscall.O_DSYNC == 0 || len(data) == 0 {
		return err
	}
	if err = c.commit(n); err == nil { // no FSYNC will follow
		return nil
	}
	refused := false
	c.locked(func() { refused = n.Failure != 0 })
	// The bytes stay in the file, as after a failed fsync. But the kernel does not count
	// them, and would place the next append on top of them. This comes first, since a
	// new worker does not repeat a write whose handle has failed.
	if !refused && pages != nil {
		_ = pages.Extend(n.ID, w.off+int64(len(data)), data[len(data)-1]) // it fails only if the connection has ended
	}
	c.locked(func() {
		// If this is a later part of a large write, the program gets a short count and no error.
		// It then sends these bytes again, which an append would store twice.
		if h, errno := c.table.Handle(in.Fh), errnoOf(err); h != nil && errno != syscall.EINTR {
			c.table.FailHandle(h, errno)
		}
	})
	return err
}

// patchPageLocked copies the direct writes that are under way into page, which the kernel
// has sent from its cache. Before it drops a page that a mapping has changed, the kernel
// sends all of it, and its old bytes would undo the write.
func (m *nodeTable) patchPageLocked(n *node, page []byte, off int64) {
	for _, w := range m.directWrites {
		start, end := max(off, w.off), min(off+int64(len(page)), w.off+int64(len(w.data)))
		if w.node == n && start < end {
			copy(page[start-off:end-off], w.data[start-w.off:])
		}
	}
}
