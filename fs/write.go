package fs

import (
	"cmp"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"blobfused/azure"
	"blobfused/cache"
)

func (o ops) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), o.serve("write", interrupt, &in.InHeader, func(c *call) error {
		n, err := c.node()
		if err != nil {
			return err
		}
		if in.Offset > uint64(cache.MaxSize-len(data)) {
			return syscall.EFBIG
		}
		direct, failure := false, syscall.Errno(0)
		c.locked(func() {
			if in.WriteFlags&fuse.WRITE_CACHE != 0 {
				c.patchPageLocked(n, data, int64(in.Offset))
			} else if h := c.table.Handle(in.Fh); h != nil {
				direct, failure = h.Direct, h.Failure
			}
		})
		switch {
		case failure != 0:
			return failure
		case direct:
			return c.writeDirect(n, in, data, func() error { return c.write(n, in, data) })
		}
		return c.write(n, in, data)
	})
}

func (c *call) write(n *node, in *fuse.WriteIn, data []byte) error {
	e := edit{keep: true, write: true, bytes: len(data), unprivileged: in.WriteFlags&fuse.WRITE_KILL_SUIDGID != 0}
	e.cached = in.WriteFlags&fuse.WRITE_CACHE != 0
	return c.edit(n, e, func(d *cache.Draft) error {
		off := int64(in.Offset)
		switch {
		case e.cached || in.Flags&syscall.O_APPEND == 0:
			return d.WriteAt(c, data, off)
		case c.replayed(): // its first run may have got part of the way
			done := min(max(d.State().Size-off, 0), int64(len(data)))
			return d.Append(c, data[done:], off+done)
		}
		return d.Append(c, data, off)
	})
}

// edit describes a change of a file's bytes.
type edit struct {
	keep         bool // it needs the old bytes
	write        bool // its failure leaves the file incomplete
	unprivileged bool // it clears the setuid bit
	bytes        int  // how many a write brings
	cached       bool // the kernel sends it from its cache, for whoever wrote there
}

// edit runs change on the file's draft, which it starts if there is none.
func (c *call) edit(n *node, e edit, change func(*cache.Draft) error) error {
	file, err := c.beginEdit(n, e)
	if err == nil && c.o.WriteBack {
		err = c.uploadClosed(n, file)
	}
	if err == nil {
		err = change(file.draft)
	}
	c.mu.Lock()
	defer c.unlock()
	defer c.doneLocked(n, file)
	if e.cached {
		n.Live.writers.add(0)
	} else {
		n.Live.writers.add(c.header.Pid)
	}
	switch {
	case err == nil:
		n.Live.ctime, n.Live.writers.opener = time.Now(), 0
		c.client.Meter().Wrote(c.blobNameLocked(n), e.bytes)
		if e.unprivileged {
			err = c.dropPrivilegeLocked(n)
		}
	case n.Failure != 0: // it may have failed only meanwhile, and the draft's error has no errno
		err = n.Failure
	// A writer that is killed just stops. But a write from the kernel's cache has been acknowledged.
	case e.write && (e.cached || errnoOf(err) != syscall.EINTR):
		if errors.Is(err, azure.ErrChanged) {
			c.tree.Invalidate(c.blobNameLocked(n))
		}
		c.failLocked(n, err)
	}
	return err
}

// beginEdit returns the file's draft with one more user, unless it returns nil.
func (c *call) beginEdit(n *node, e edit) (file *draftState, err error) {
	// Bytes from the kernel's cache have been acknowledged. Without the lease they
	// cannot be committed, but they can be kept.
	if err := c.writable(); err != nil && !e.cached {
		return nil, err
	}
	use := func() {
		if n.Failure != 0 {
			err = n.Failure
		} else {
			file = c.useLocked(n)
		}
	}
	if c.locked(use); file == nil && err == nil {
		if err := c.view.MakeRoom(c); err != nil {
			return nil, err
		}
		c.locked(func() {
			if n.Live.file == nil && n.Failure == 0 {
				err = c.startDraftLocked(n, e.keep)
			}
			if err == nil {
				use()
			}
		})
	}
	return file, err
}

func (c *call) startDraftLocked(n *node, keep bool) error {
	if n.Blob == nil {
		return syscall.ESTALE
	}
	d, err := c.view.NewDraft(cache.Target{Name: n.Blob.Name, Base: n.Blob}, n.Blob.Props, keep)
	if err != nil {
		return err
	}
	d.Reuse(n.Live.answer)
	n.Live.answer = nil
	c.attachLocked(n, d)
	if n.Removed {
		return d.Orphan()
	}
	return nil
}

func (m *nodeTable) dropPrivilegeLocked(n *node) error {
	if n.Live.file == nil {
		return nil
	}
	d := n.Live.file.draft
	meta := d.State().Props.Meta
	a := meta.Attr()
	if a.Mode == withoutPrivilege(a.Mode) {
		return nil
	}
	a.Mode = withoutPrivilege(a.Mode)
	m.notifier.attr(n.ID)
	return d.SetMetadata(meta.WithAttr(a), time.Time{})
}

// truncate sets a file's size. overwrite says that it is for O_TRUNC.
func (c *call) truncate(n *node, size int64, overwrite, unprivileged bool) error {
	return c.edit(n, edit{keep: size > 0, unprivileged: unprivileged},
		func(d *cache.Draft) error {
			if c.replayed() && !overwrite && d.State().Size == size {
				return nil // the first run did it, and may have stored it
			}
			return d.Truncate(c, size, overwrite)
		})
}

// resize is ftruncate(2) or, byName, truncate(2) and O_TRUNC, which look alike.
// With no open file to close later, it stores the result itself.
func (c *call) resize(n *node, size int64, byName, unprivileged bool) (err error) {
	var old int64
	var writers int
	var opener bool
	c.locked(func() {
		opener = n.Live.writers.opener == c.header.Pid && c.header.Pid != 0
		_, old, _ = c.storedLocked(n)
		if _, writers = n.Handles(); c.table.Handle(c.id()) != nil {
			writers-- // the first run's own
		}
		if b := n.Blob; b != nil && b.Type != "" {
			err = azure.ErrImmutable
		} else if _, named := c.pathLocked(n); !named && writers == 0 {
			err = syscall.ESTALE
		}
	})
	overwrite := byName && size == 0 && writers > 0
	switch {
	case err != nil || size == old && !overwrite && !c.replayed():
		return c.onlyOnce(err)
	case size > cache.MaxSize:
		return syscall.EFBIG
	case writers > 0:
		if err = c.truncate(n, size, overwrite, unprivileged); overwrite && !opener {
			c.locked(func() { shareLocked(n) })
		}
		return err
	}
	if err := c.confirm(n, true); !c.replayed() && errors.Is(err, azure.ErrChanged) {
		return syscall.ESTALE
	}
	c.locked(func() { c.table.OpenHandle(c.id(), n, true) })
	defer c.release(c.id())
	if err = c.truncate(n, size, false, unprivileged); err == nil {
		err = c.close(n)
	}
	return c.onlyOnce(err)
}

func (o ops) Fallocate(interrupt <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return o.serve("fallocate", interrupt, &in.InHeader, func(c *call) error {
		const zeroing = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_ZERO_RANGE
		n, err := c.node()
		if err = cmp.Or(err, c.writable()); err != nil {
			return err
		}
		if in.Mode&^(zeroing|unix.FALLOC_FL_KEEP_SIZE) != 0 {
			return syscall.EOPNOTSUPP
		}
		var size int64
		c.locked(func() { _, size, _ = c.storedLocked(n) })
		start, end := int64(in.Offset), int64(in.Offset+in.Length)
		if in.Mode&zeroing != 0 && start < size {
			err = c.edit(n, edit{keep: true, write: true}, func(d *cache.Draft) (err error) {
				zeros := make([]byte, 256<<10)
				for off := start; off < min(end, size) && err == nil; off += int64(len(zeros)) {
					err = d.WriteAt(c, zeros[:min(int64(len(zeros)), min(end, size)-off)], off)
				}
				return err
			})
		}
		if err != nil || end <= size || in.Mode&unix.FALLOC_FL_KEEP_SIZE != 0 {
			return err // a container cannot run out of room, so there is nothing to reserve
		}
		return c.edit(n, edit{keep: true}, func(d *cache.Draft) error { return d.Extend(c, end) })
	})
}
