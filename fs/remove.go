package fs

import (
	"cmp"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/fs/internal/inode"
	"blobfused/fs/internal/tree"
)

func (o ops) Unlink(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return o.serve("unlink", interrupt, in, func(c *call) error { return c.remove(name, changing, c.deleteFile) })
}

func (o ops) Rmdir(interrupt <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return o.serve("rmdir", interrupt, in, func(c *call) error { return c.remove(name, moving, c.deleteDir) })
}

func (c *call) remove(name string, kind claimKind, erase func(*node) error) error {
	c.name = name
	segment, err := encode(name)
	if err = cmp.Or(c.writable(), err); err != nil {
		return err
	}
	var dir, n *node
	store := func() error { return c.storeFirst(c.header.NodeId, segment, inDoubt) }
	release, err := c.claimStored(store, func() (_ []*node, release func(), err error) {
		if dir, release, err = c.claimChild(kind, segment); err == nil {
			c.locked(func() { n = dir.Child(segment) })
		}
		return []*node{n}, release, err
	})
	if err != nil {
		return err
	}
	defer release()
	if n == nil {
		return c.missingNode()
	}
	if err := erase(n); err != nil {
		if !tree.Refused(err) {
			c.invalidate(c.name)
		}
		return err
	}
	var e tree.Entry
	c.locked(func() {
		if e = c.tree.Record(tree.Entry{Name: c.name}); n.IsDir() && n.Blob == nil {
			c.tree.Invalidate(c.name) // it may have hidden a file
		}
		touchLocked(dir)
		err = c.unlinkLocked(n)
	})
	c.broadcast(c, storedChange{Entry: e})
	c.keepDir(dir)
	return err
}

// missingNode returns the result of a request for a name that the kernel has a node for,
// and we do not.
func (c *call) missingNode() error {
	if c.replayed() {
		return nil // the first run did it
	}
	return syscall.ESTALE // on which the kernel looks the name up again
}

// unlinkLocked notes that this mount has deleted or replaced n's blob.
func (m *Mount) unlinkLocked(n *node) (err error) {
	n.Removed, n.Live.ctime = true, time.Now()
	if file := n.Live.file; file != nil {
		err = file.draft.Orphan()
	}
	m.table.Move(n, nil, "")
	m.reconcileLocked(n)
	m.table.Collect(n)
	return err
}

func (c *call) deleteFile(n *node) error {
	b, err := c.prepareRemoval(n)
	if err != nil || b == nil {
		return err
	}
	// A replay must not delete what someone wrote after the first run.
	err = c.client.Delete(c, c.name, azure.Condition{ETag: b.ETag, Force: !c.replayed()})
	if errors.Is(err, azure.ErrChanged) {
		if c.markStale(n); c.replayed() {
			return nil
		}
	}
	return err
}

// currentBlob returns the version of a file that storage has, as far as we know.
func (c *call) currentBlob(n *node) (b *azure.Blob, err error) {
	var file *draftState
	if c.locked(func() { b, file = n.Blob, n.Live.file }); file == nil {
		return b, nil
	}
	if err := file.draft.Settle(c); err != nil {
		return nil, err
	}
	c.locked(func() {
		st := file.draft.State()
		if !st.Gone && !st.Overtaken {
			c.setBlobLocked(n, st.Base, n.Live.at)
		}
		if b = n.Blob; st.Overtaken {
			b = st.Base
		}
	})
	return b, nil
}

// prepareRemoval runs before a file's blob is deleted or replaced,
// and returns that blob. If the file is open, its bytes are first copied to
// local disk, where they fit.
func (c *call) prepareRemoval(n *node) (*azure.Blob, error) {
	if err := c.beginRemoval(n); err != nil {
		return nil, err
	}
	b, err := c.currentBlob(n)
	isOpen := func() (open bool) {
		c.locked(func() {
			handles, _ := n.Handles()
			open = handles > 0
		})
		return open
	}
	if err != nil || b == nil || b.Size == 0 || n.Type != syscall.S_IFREG || !isOpen() {
		return b, err
	}
	if b.Size > c.view.Capacity()/2 {
		c.o.Log.Warn("an open file that is being removed does not fit the cache, so reading it may fail", "name", b.Name)
		return b, nil
	}
	file, err := c.beginEdit(n, edit{keep: true})
	if err == nil {
		c.afterwards = append(c.afterwards, file.draft.Pin())
		err = file.draft.Detach(c, isOpen)
	}
	if file != nil {
		// The draft must last until the name is gone, and the claim keeps uploads off it.
		c.afterwards = append(c.afterwards, func() { c.doneLocked(n, file) })
	}
	if err != nil && (!tree.Refused(err) || c.Err() != nil) {
		return nil, err
	} else if err != nil {
		c.o.Log.Warn("an open file that is being removed cannot be copied, so reading it may fail", "name", b.Name, "error", err)
	}
	return b, nil
}

// emptyDir fails unless a directory is empty, and deletes the marker "dir/".
func (c *call) emptyDir(n *node, name string) error {
	unsaved := false
	if c.locked(func() { unsaved = c.unsavedLocked(n) }); unsaved {
		return syscall.ENOTEMPTY
	}
	marker, err := c.tree.Empty(c, name+"/")
	if errors.Is(err, azure.ErrNotEmpty) {
		c.tree.InvalidatePrefix(name + "/") // the caller may have seen it empty
		return syscall.ENOTEMPTY
	}
	if err != nil || marker == nil {
		return err
	}
	return c.client.Delete(c, marker.Name, azure.Condition{ETag: marker.ETag, Force: true})
}

func (c *call) deleteDir(n *node) error {
	if err := c.emptyDir(n, c.name); err != nil {
		return err
	}
	return c.deleteMarker(n, c.name)
}

func (c *call) deleteMarker(n *node, name string) error {
	var marker *azure.Blob
	if c.locked(func() { marker = n.Blob }); marker == nil {
		return nil
	}
	err := c.client.Delete(c, name, azure.Condition{ETag: marker.ETag})
	if errors.Is(err, azure.ErrChanged) {
		c.markStale(n)
		return syscall.ESTALE
	}
	return err
}

// keepDir writes the marker of a directory that has lost its last child, and
// would otherwise vanish with it.
func (c *call) keepDir(dir *node) {
	var name string
	var meta azure.Metadata
	c.locked(func() {
		if path, named := c.pathLocked(dir); named && dir.Blob == nil && dir.ID != inode.RootID {
			name, meta = path, azure.Metadata{}.WithAttr(azure.Attr{Mode: syscall.S_IFDIR})
		}
	})
	if name == "" {
		return
	}
	inhabited, err := c.tree.Inhabited(c, name+"/")
	if err != nil || inhabited {
		return
	}
	b, err := c.client.Put(c, name, nil, 0, azure.Props{Meta: meta}, azure.Condition{})
	if err != nil {
		c.o.Log.Debug("an emptied directory gets no marker", "name", name, "error", err)
		return
	}
	e := c.tree.Record(tree.Of(b, time.Time{}))
	c.locked(func() { c.setBlobLocked(dir, b, e.At) })
	c.broadcast(c, storedChange{e, b})
}
