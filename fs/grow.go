package fs

import (
	"errors"
	"sync"
	"syscall"
)

// This file tells the kernel that an open file has grown. The kernel pads a
// file's last page with zeros, and would serve those as the new bytes. So there
// are three steps: the node serves the new version, that page is dropped, and only
// then is the new size reported.
//
// A reader's kernel asks for that size. But the kernel places an append at the end
// that it knows, without asking, and would overwrite what the file has gained. So
// an open for writing pushes the size first.

type growthState struct {
	growing  chan struct{} // closed once replies give the whole size; nil if they do
	reported int64         // while growing, the size that replies may give

	unpushed bool       // the file has grown since its size was last pushed
	pushing  sync.Mutex // held across a push; comes before nodeTable.mu
}

// kernelMayLag says whether the kernel's size of n may be less than the file's.
func kernelMayLag(n *node) bool { return n.Live.follower != nil && n.Live.follower.unpushed }

func isGrowing(n *node) bool { return n.Live.follower != nil && n.Live.follower.growing != nil }

// reportedSize is the size to give the kernel for a file of this size.
func reportedSize(n *node, size int64) int64 {
	if isGrowing(n) && n.Live.file == nil {
		return min(size, n.Live.follower.reported)
	}
	return size
}

// growLocked starts the steps for a node that has just got a larger version. from is the size before.
func (m *Mount) growLocked(n *node, from int64) {
	f := followerOf(n)
	f.unpushed = true
	if f.growing == nil {
		f.growing, f.reported = make(chan struct{}), from
		m.spawnLocked(func() { m.finishGrowth(n) })
	}
}

// resumeGrowth finishes what an earlier worker began.
func (m *Mount) resumeGrowth() {
	m.locked(func() {
		for n := range m.table.Nodes() {
			if isGrowing(n) {
				m.spawnLocked(func() { m.finishGrowth(n) })
			}
		}
	})
}

// finishGrowth runs apart from the handlers, because dropping a page waits for a
// READ of it. It goes on until replies give the node's size. If the
// connection is being handed over, it leaves the rest to the next worker.
func (m *nodeTable) finishGrowth(n *node) {
	kernel := m.notifier.pageCache()
	for kernel != nil {
		var from, to int64
		m.locked(func() { from, to = n.Live.follower.reported, storedSize(n) })
		if to > from && !delivered(kernel.InvalidatePages(n.ID, from, to-from)) {
			return
		}
		m.locked(func() { n.Live.follower.reported = max(from, to) })
		m.notifier.attr(n.ID)
		if m.endGrowth(n) {
			return
		}
	}
}

// endGrowth returns false if the file has grown again.
func (m *nodeTable) endGrowth(n *node) bool {
	m.mu.Lock()
	defer m.unlock()
	f := n.Live.follower
	if storedSize(n) > f.reported {
		return false
	}
	close(f.growing)
	f.growing = nil
	m.saveFollowerLocked(n)
	return true
}

// storedSize is 0 for a file with a draft, whose size the kernel keeps itself.
func storedSize(n *node) int64 {
	if n.Blob == nil || n.Live.file != nil {
		return 0
	}
	return n.Blob.Size
}

// delivered counts a notification about a node that the kernel no longer has.
func delivered(err error) bool { return err == nil || errors.Is(err, syscall.ENOENT) }

// awaitGrowth returns once replies give n's whole size. A READ must not call it.
func (c *call) awaitGrowth(n *node, wait func(<-chan struct{}) error) error {
	var growing chan struct{}
	c.locked(func() {
		if isGrowing(n) {
			growing = n.Live.follower.growing
		}
	})
	if growing == nil {
		return nil
	}
	return wait(growing)
}

// pushSize returns once the kernel has the size of a file that is being opened for writing.
func (c *call) pushSize(n *node) error {
	for {
		if err := c.awaitGrowth(n, c.await); err != nil {
			return err
		}
		var lags bool
		var size int64
		c.locked(func() { lags, size = kernelMayLag(n), storedSize(n) })
		if !lags {
			return nil
		}
		last := make([]byte, 1)
		if size > 0 {
			if _, err := c.readInto(last, size-1); err != nil {
				return err
			}
		}
		if err := c.pushIfCurrent(n, size, last[0]); err != nil {
			return err
		}
	}
}

// pushIfCurrent does nothing if the size has changed since the last byte was read, or
// if another open has pushed it, since that one may have truncated the file by now.
func (m *nodeTable) pushIfCurrent(n *node, size int64, last byte) error {
	f := n.Live.follower
	f.pushing.Lock()
	defer f.pushing.Unlock()
	current := func() bool { return f.unpushed && !isGrowing(n) && storedSize(n) == size }
	var due bool
	m.locked(func() { due = current() })
	if !due {
		return nil
	}
	if kernel := m.notifier.pageCache(); size > 0 && (kernel == nil || !delivered(kernel.Extend(n.ID, size, last))) {
		return syscall.ESTALE // the connection is being handed over; the kernel opens the file again
	}
	m.locked(func() {
		if current() {
			f.unpushed = false
			m.saveFollowerLocked(n)
		}
	})
	return nil
}
