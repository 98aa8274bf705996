package fs

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/fs/internal/inode"
	"blobfused/fs/internal/tree"
)

// fattrKillSuidgid is FATTR_KILL_SUIDGID, which go-fuse does not name.
const fattrKillSuidgid = 1 << 11

func (o ops) SetAttr(interrupt <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	return o.serve("setattr", interrupt, &in.InHeader, func(c *call) error {
		n, err := c.node()
		if err = cmp.Or(err, c.writable()); err != nil {
			return err
		}
		fromCache := c.noteKernelMtime(n, in)
		if size, ok := in.GetSize(); ok {
			err = c.resize(n, int64(size), in.Valid&fuse.FATTR_FH == 0, in.Valid&fattrKillSuidgid != 0)
			if !fromCache {
				in.Valid &^= fuse.FATTR_MTIME | fuse.FATTR_MTIME_NOW // the draft sets it
			}
		}
		if err == nil && in.Valid&(fuse.FATTR_MODE|fuse.FATTR_UID|fuse.FATTR_GID|fuse.FATTR_ATIME|fuse.FATTR_MTIME) != 0 {
			err = c.changeMeta(n, func(meta azure.Metadata) (azure.Metadata, time.Time, error) { return c.setAttrLocked(n, meta, in) })
		}
		c.locked(func() { c.attrOutLocked(n, out) })
		return err
	})
}

// withoutPrivilege clears the bits that a write or a chown takes away.
func withoutPrivilege(mode uint32) uint32 {
	if mode&syscall.S_IXGRP != 0 {
		mode &^= syscall.S_ISGID
	}
	return mode &^ syscall.S_ISUID
}

// setAttrLocked stores only what differs from what the node shows without it.
func (m *Mount) setAttrLocked(n *node, meta azure.Metadata, in *fuse.SetAttrIn) (_ azure.Metadata, mtime time.Time, err error) {
	shown, _ := m.posixLocked(n)
	a := meta.Attr()
	before := a
	mode := shown.Mode
	if in.Valid&fattrKillSuidgid != 0 {
		mode = withoutPrivilege(mode)
	}
	if perm, ok := in.GetMode(); ok {
		mode = n.Type | perm&0o7777
	}
	if mode != shown.Mode {
		a.Mode, a.HasMode = mode, true
	}
	if uid, ok := in.GetUID(); ok && uid != shown.UID {
		a.UID, a.HasUID = uid, true
	}
	if gid, ok := in.GetGID(); ok && gid != shown.GID {
		a.GID, a.HasGID = gid, true
	}
	atime, setAtime := in.GetATime()
	mtime, setMtime := in.GetMTime()
	for _, t := range []time.Time{atime, mtime} {
		if !t.IsZero() && (t.After(time.Unix(0, math.MaxInt64)) || t.Before(time.Unix(0, math.MinInt64))) {
			return nil, mtime, syscall.EINVAL
		}
	}
	if setMtime {
		n.Live.touched = time.Time{}
	}
	if !setAtime {
		atime = shown.Atime
	}
	if setMtime && !mtime.Equal(shown.Mtime) {
		a.Mtime, a.Atime = mtime, atime
	} else if mtime = (time.Time{}); !atime.Equal(shown.Atime) {
		a.Atime = atime
	}
	if n.Live.ctime = time.Now(); a == before && mtime.IsZero() {
		return meta, mtime, nil
	}
	a.Mode = n.Type | a.Mode&0o7777
	return meta.WithAttr(a), mtime, nil
}

// changeMeta stores new metadata for a node. change runs under nodeTable.mu: it gets the
// old metadata, and returns the new with the new mtime, if there is one. If the file
// has unsaved bytes, the metadata is stored by their commit.
func (c *call) changeMeta(n *node, change func(azure.Metadata) (azure.Metadata, time.Time, error)) error {
	name, release, err := c.claimNode(c, n, claim{kind: changing})
	if err != nil {
		return err
	}
	defer release()
	c.name = name
	if err := c.completeDirectory(n); err != nil {
		return err
	}
	var was *azure.Blob
	var meta azure.Metadata
	if c.locked(func() { was, meta, err = c.changeLocallyLocked(n, change) }); err != nil || meta == nil {
		return c.onlyOnce(err)
	}
	var b *azure.Blob
	if was != nil {
		b, err = c.client.ChangeMetadata(c, was, meta, c.token())
	} else { // a directory without a marker
		b, err = c.client.Put(c, name, nil, 0, azure.Props{Meta: meta}, azure.Condition{Token: c.token()})
	}
	if errors.Is(err, azure.ErrChanged) || errors.Is(err, azure.ErrNotFound) {
		c.markStale(n)
	}
	if conflict, ok := errors.AsType[*azure.Conflict](err); ok && conflict.Fate.Landed() {
		c.invalidate(name) // someone has changed it again
		return nil
	} else if err != nil {
		return c.onlyOnce(err)
	}
	var e tree.Entry
	c.locked(func() {
		e = c.tree.Record(tree.Of(b, time.Time{}))
		err = c.setOwnVersionLocked(n, b, e.At)
	})
	c.broadcast(c, storedChange{e, cmp.Or(was, b)})
	return err
}

// completeDirectory fetches the metadata of a hierarchical account's directory,
// which a listing may leave out, and which a change would then erase.
func (c *call) completeDirectory(n *node) error {
	var bare bool
	c.locked(func() {
		bare = n.IsDir() && !n.Removed && n.ID != inode.RootID && (n.Blob == nil || len(n.Blob.Meta) <= 1)
	})
	if !bare || !c.client.Hierarchical(c) {
		return nil
	}
	b, err := c.client.Stat(c, c.name)
	if errors.Is(err, azure.ErrNotFound) {
		return nil // the change itself finds out what became of it
	}
	if err == nil && b.Meta.Attr().Mode&syscall.S_IFMT == syscall.S_IFDIR {
		c.locked(func() {
			n.Blob = b
			c.table.Save(n)
		})
	}
	return err
}

// changeLocallyLocked returns the metadata to send, or nil if there is none.
func (c *call) changeLocallyLocked(n *node, change func(azure.Metadata) (azure.Metadata, time.Time, error)) (*azure.Blob, azure.Metadata, error) {
	_, named := c.pathLocked(n)
	if n.Failure != 0 || !named && !n.Removed && !c.unsavedLocked(n) {
		return nil, nil, cmp.Or(n.Failure, syscall.ESTALE)
	}
	old, _, _ := c.storedLocked(n)
	meta, mtime, err := change(old)
	if err != nil || slices.Equal(meta, old) && mtime.IsZero() {
		return nil, nil, err
	}
	n.Live.ctime = time.Now()
	if file := n.Live.file; file != nil && (n.Removed || c.unsavedLocked(n)) {
		return nil, nil, file.draft.SetMetadata(meta, mtime)
	}
	// The request changes Last-Modified, so an mtime that came from there must be stored.
	shown, _ := c.posixLocked(n)
	a := meta.Attr()
	a.Mode, a.Mtime = n.Type|a.Mode&0o7777, cmp.Or(mtime, shown.Mtime)
	meta = meta.WithAttr(a)
	if n.Removed {
		b := *cmp.Or(n.Blob, &azure.Blob{})
		b.Meta, n.Blob = meta, &b
		c.table.Save(n)
		return nil, nil, nil
	}
	return n.Blob, meta, nil
}

// setOwnVersionLocked moves a node to a version that this mount made with the same bytes,
// by a rename or a change of metadata.
func (m *Mount) setOwnVersionLocked(n *node, b *azure.Blob, at time.Time) error {
	if n.Blob != nil && !n.IsDir() {
		m.view.Carry(n.Blob, b)
	}
	m.setBlobLocked(n, b, at)
	if n.Live.file == nil {
		return nil
	}
	d := n.Live.file.draft
	st := d.State()
	st.Name, st.Base = b.Name, b
	if st.Dirty {
		st.Props.Meta = st.Props.Meta.WithInode(b.Name, n.Ino)
		return d.Retarget(st.Target, st.Props)
	}
	return cmp.Or(d.Retarget(st.Target, b.Props), d.SetMetadata(b.Meta, b.Meta.Attr().Mtime))
}
