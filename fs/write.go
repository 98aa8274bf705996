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
		return c.edit(n, edit{keep: true, write: true, unprivileged: in.WriteFlags&fuse.WRITE_KILL_SUIDGID != 0},
			func(d *cache.Draft) error { return d.WriteAt(c, data, int64(in.Offset)) })
	})
}

// edit describes a change of a file's bytes.
type edit struct {
	keep         bool // it needs the old bytes
	write        bool // its failure leaves the file incomplete
	unprivileged bool // it clears the setuid bit
}

// edit runs change on the file's draft, which it starts if there is none.
func (c *call) edit(n *node, e edit, change func(*cache.Draft) error) error {
	file, err := c.beginEdit(n, e.keep)
	if err == nil && c.o.WriteBack {
		err = c.uploadClosed(n, file)
	}
	if err == nil {
		err = change(file.draft)
	}
	c.mu.Lock()
	defer c.unlock()
	if file != nil {
		file.users--
	}
	switch {
	case err == nil:
		n.Live.ctime, n.Live.writer = time.Now(), 0
		if e.unprivileged {
			err = c.dropPrivilegeLocked(n)
		}
	case e.write && n.Failure == 0 && errnoOf(err) != syscall.EINTR: // a writer that is killed just stops
		c.failLocked(n, err)
	}
	c.tendLocked(n)
	return err
}

// beginEdit returns the file's draft with one more user, unless it returns nil.
func (c *call) beginEdit(n *node, keep bool) (file *draftState, err error) {
	if err := c.writable(); err != nil {
		return nil, err
	}
	use := func() {
		if file = n.Live.file; n.Failure != 0 {
			file, err = nil, n.Failure
		} else if file != nil {
			file.users++
			file.giveWay()
		}
	}
	if c.locked(use); file == nil && err == nil {
		if err := c.view.MakeRoom(c); err != nil {
			return nil, err
		}
		c.locked(func() {
			if n.Live.file == nil && n.Failure == 0 {
				err = c.startDraftLocked(n, keep)
			}
			if err == nil {
				use()
			}
		})
	}
	return file, err
}

func (m *Mount) startDraftLocked(n *node, keep bool) error {
	if n.Blob == nil {
		return syscall.ESTALE
	}
	props := n.Blob.Props
	d, err := m.view.NewDraft(cache.Target{Name: n.Blob.Name, Base: n.Blob}, props, keep)
	if err != nil {
		return err
	}
	if m.attachLocked(n, d); n.Removed {
		return d.Orphan()
	}
	return nil
}

func (m *Mount) dropPrivilegeLocked(n *node) error {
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
		func(d *cache.Draft) error { return d.Truncate(c, size, overwrite) })
}

// resize is ftruncate(2) or, byName, truncate(2) and O_TRUNC, which look alike.
// With no open file to close later, it stores the result itself.
func (c *call) resize(n *node, size int64, byName, unprivileged bool) (err error) {
	var old int64
	var writers int
	var opener bool
	c.locked(func() {
		opener = n.Live.writer == c.header.Pid && c.header.Pid != 0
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
		return err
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
	if err := c.truncate(n, size, false, unprivileged); err != nil {
		return err
	}
	return c.close(n)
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
		return c.resize(n, end, false, false)
	})
}

func (o ops) Flush(interrupt <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	if o.o.ReadOnly {
		return fuse.ENOSYS
	}
	return o.serve("close", interrupt, &in.InHeader, func(c *call) (err error) {
		var n *node
		var st cache.State
		c.locked(func() {
			if h := c.table.Handle(in.Fh); h != nil && h.Write {
				if n = h.Node; n.Failure != 0 {
					err = n.Failure
				} else if n.Live.file != nil {
					st = n.Live.file.draft.State()
				}
			}
		})
		// A shell closes a duplicate of the descriptor before the command writes. No
		// other node must see an old file empty, and a new one is spared an upload.
		if !st.Dirty || st.Blank && (st.Base != nil || !st.Exclusive && redirected(in.Pid, n.Ino)) {
			return err
		}
		return c.close(n)
	})
}

// close makes a file safe: in storage or, with write-back, on local disk.
func (c *call) close(n *node) error {
	var file *draftState
	c.locked(func() {
		if file = n.Live.file; file != nil {
			file.users++
			file.giveWay()
		}
	})
	if file == nil {
		return nil
	}
	defer c.locked(func() {
		file.users--
		c.tendLocked(n)
	})
	// If the journal cannot be written, storage is the place to be safe in.
	err := file.draft.Close(c)
	if st := file.draft.State(); err == nil && c.o.WriteBack && !st.Dropped && !st.Orphan && file.draft.Secure() == nil {
		return c.writable()
	}
	return c.commit(n)
}

func (o ops) Fsync(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return o.serve("fsync", interrupt, &in.InHeader, func(c *call) error {
		n, err := c.node()
		if err == nil && !n.IsDir() {
			err = c.commit(n)
		}
		c.locked(func() {
			if unheard := c.table.SetUnheard(0); unheard != 0 && err == nil {
				err = unheard
			}
		})
		return err
	})
}

func (o ops) FsyncDir(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return o.Fsync(interrupt, in)
}
