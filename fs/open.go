package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/cache"
)

func (o ops) Open(interrupt <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if o.noOpens {
		return fuse.ENOSYS // the kernel stops asking, which makes cached files as fast as local ones
	}
	return o.serve("open", interrupt, &in.InHeader, func(c *call) error {
		n, err := c.node()
		if err != nil {
			return err
		}
		began := c.now()
		err = c.open(n, in.Flags, out)
		c.locked(func() { c.endOpenLocked(n.Name(), n.Removed, began, err) })
		if err == nil && in.Flags&syscall.O_ACCMODE != syscall.O_WRONLY {
			c.opened(n)
		}
		return err
	})
}

func isWrite(flags uint32) bool { return flags&syscall.O_ACCMODE != syscall.O_RDONLY }

// isAppend says whether a handle can only append. Its commit finds the blob's end,
// so the open need not check the version.
func isAppend(flags uint32) bool {
	return flags&(syscall.O_ACCMODE|syscall.O_APPEND) == syscall.O_WRONLY|syscall.O_APPEND
}

func (c *call) open(n *node, flags uint32, out *fuse.OpenOut) error {
	write := isWrite(flags)
	if write {
		if err := c.writable(); err != nil {
			return err
		}
	}
	if err := c.revalidate(n); err != nil {
		return err
	}
	var collecting <-chan struct{}
	if !write {
		collecting = c.collect(n)
	}
	var err error
	if c.needsCheck(n, flags) {
		err = c.confirm(n, write)
	}
	if err == nil {
		err = c.finishOpening(n, write, collecting)
	}
	changed := errors.Is(err, azure.ErrChanged)
	if err != nil && !changed {
		return err
	}
	return c.whenNotRemoving(n, func() error {
		if changed && !n.Removed {
			return syscall.ESTALE // on which the kernel looks the name up again
		}
		return c.openLocked(n, flags, out)
	})
}

// needsCheck says whether an open must ask if its file is still the current version.
func (c *call) needsCheck(n *node, flags uint32) bool {
	write, known, stored := isWrite(flags), false, false
	c.locked(func() {
		n.Live.answer = nil
		if write && n.Live.justAsked {
			n.Live.answer = &cache.Answer{Blob: n.Blob, At: n.Live.at}
		}
		known = n.Live.justAsked || c.retries.foundCurrent(c.header.Pid, n.Name(), n.Live.at) || c.o.Immutable
		// An append to an old version is rebased, which supersedes the node. So it is
		// checked if that would affect somebody else who has the file open.
		if open, _ := n.Handles(); open == 0 && isAppend(flags) {
			known = true
		}
		n.Live.justAsked, stored = false, n.Blob != nil && n.Live.file == nil
		if stored && !write {
			known = known && !n.Blob.Archived // so that it is the open that fails
			n.Live.confirmed = n.Live.confirmed || known
		}
	})
	// Which version O_TRUNC empties matters only if the upload may come after the close:
	// with write-back, or if nothing is written and the last close cannot be told.
	return stored && !known && (!write || c.o.WriteBack || !fdinfoHasInode || !truncating(c.header.Pid))
}

func (c *call) openLocked(n *node, flags uint32, out *fuse.OpenOut) error {
	write := isWrite(flags)
	open, _ := n.Handles()
	if _, named := c.pathLocked(n); !named && (!n.Removed || open == 0) && (write || !isPinned(n)) || write && kernelMayLag(n) {
		return syscall.ESTALE
	}
	if b := n.Blob; write && b != nil && b.Type != "" {
		return fmt.Errorf("it is a blob of type %s, and only block blobs can be written: %w", b.Type, azure.ErrImmutable)
	}
	if _, writers := n.Handles(); write && c.table.Handle(c.id()) == nil {
		n.Live.writers.opened(c.header.Pid, writers == 0)
		if writers > 0 {
			shareLocked(n)
		}
	}
	c.table.OpenHandle(c.id(), n, write)
	n.Live.unused = false
	out.Fh, out.OpenFlags = c.id(), fuse.FOPEN_KEEP_CACHE
	switch {
	case !write:
		out.OpenFlags |= fuse.FOPEN_NOFLUSH
	case c.writesDirect(flags, open):
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
		c.table.SetDirect(c.table.Handle(c.id()))
	}
	return nil
}

// shareLocked notes that a file has a writer that may not have used O_TRUNC.
func shareLocked(n *node) {
	if file := n.Live.file; file != nil {
		file.draft.Share()
	}
}

// confirm makes sure that a file about to be opened is still the version that we
// remember. Found out any later, a change would fail a read or the close.
func (c *call) confirm(n *node, write bool) error {
	var reader *cache.Reader
	var b *azure.Blob
	c.locked(func() {
		if b = n.Blob; b == nil || n.Live.file != nil || n.Parent() == nil || !write && n.Live.confirmed {
			return
		}
		n.Live.confirmed = n.Live.confirmed || !write
		reader = c.readerLocked(n)
	})
	if reader == nil || !write && reader.Cached() || c.client.Silence() > outageAfter {
		return nil
	}
	ctx, cancel := context.WithTimeout(c, outageAfter)
	defer cancel()
	var err error
	if write {
		var now *azure.Blob
		if now, err = c.client.Stat(ctx, b.Name); errors.Is(err, azure.ErrNotFound) || err == nil && now.ETag != b.ETag {
			err = azure.ErrChanged
		} else if err == nil {
			c.locked(func() { n.Live.answer = &cache.Answer{Blob: now, At: time.Now()} })
		}
	} else {
		c.prefetchAfter(n)
		err = reader.Confirm(ctx)
	}
	switch {
	case errors.Is(err, azure.ErrChanged):
		if c.catchUp(n, b) == nil {
			return nil
		}
		return err
	case errors.Is(err, azure.ErrDenied) && !write, errors.Is(err, azure.ErrArchived):
		c.locked(func() { n.Live.confirmed = false })
		return err
	}
	return context.Cause(c)
}

func (o ops) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { o.release(in.Fh) }

func (m *Mount) release(id uint64) { m.locked(func() { m.releaseLocked(id) }) }

func (m *Mount) releaseLocked(id uint64) {
	h := m.table.Handle(id)
	if h == nil {
		return
	}
	m.listings.close(id)
	m.table.CloseHandle(h)
	if h.Write {
		shareLocked(h.Node)
	}
	m.collectLaterLocked(h.Node)
	m.reconcileLocked(h.Node)
	m.table.Collect(h.Node)
}
