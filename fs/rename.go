package fs

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs/internal/tree"
)

var errBusy = errors.New("part of the file is staged under its name and no longer fits the cache, so it cannot be renamed until it is closed or synced")

// rename is one request's source and destination.
type rename struct {
	*call
	fromDir, toDir *node
	source, victim *node // victim is what has the new name now, or nil
	from, to       string
	toSegment      string
	replace        bool
}

func (o ops) Rename(interrupt <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	return o.serve("rename", interrupt, &in.InHeader, func(c *call) error {
		if in.Flags&^unix.RENAME_NOREPLACE != 0 {
			return syscall.EINVAL
		}
		c.name = oldName
		fromSegment, fromErr := encode(oldName)
		toSegment, toErr := encode(newName)
		if err := cmp.Or(c.writable(), fromErr, toErr); err != nil {
			return err
		}
		r := &rename{call: c, toSegment: toSegment, replace: in.Flags == 0}
		store := func() error { return c.storeBeforeRename(fromSegment, in.Newdir, toSegment) }
		release, err := c.claimStored(store, func() ([]*node, func(), error) {
			_, release, err := c.claim(c, claim{kind: moving}, func() ([]string, error) {
				r.fromDir, r.from, fromErr = c.childNameLocked(in.NodeId, fromSegment)
				r.toDir, r.to, toErr = c.childNameLocked(in.Newdir, toSegment)
				if err := cmp.Or(fromErr, toErr); err != nil {
					return nil, err
				}
				r.source, r.victim = r.fromDir.Child(fromSegment), r.toDir.Child(toSegment)
				return []string{r.from, r.to}, nil
			})
			return []*node{r.source, r.victim}, release, err
		})
		if err != nil {
			return err
		}
		defer release()
		c.name = r.from
		return r.run()
	})
}

// storeBeforeRename commits the files that a rename must find in storage as they
// are here. A blob that is out of date would be published under the new name.
func (c *call) storeBeforeRename(from string, toDir uint64, to string) error {
	var victim *node
	c.locked(func() { victim = c.childLocked(toDir, to) })
	if err := c.storeFirst(toDir, to, inDoubt); err != nil {
		return err
	}
	return c.storeFirst(c.header.NodeId, from, func(n *node, st cache.State) bool {
		itself := n.Parent().ID == c.header.NodeId
		return inDoubt(n, st) || itself && st.Base != nil && (st.Closed || victim != nil)
	})
}

func (r *rename) run() error {
	switch {
	case r.source == nil:
		return r.missingNode()
	case r.client.CheckName(r.to) != nil:
		return syscall.ENAMETOOLONG
	case r.victim != nil && r.victim.IsDir() != r.source.IsDir():
		return syscall.ESTALE
	}
	move := r.moveFile
	if r.source.IsDir() {
		move = r.moveDir
	}
	changes, err := move()
	if err != nil {
		if _, untouched := err.(syscall.Errno); untouched && !errors.Is(err, syscall.EINTR) { //nolint:errorlint // a bare errno is our own refusal
			r.tree.Invalidate(r.from)
			r.tree.Invalidate(r.to)
		} else {
			r.invalidate(r.from, r.to)
		}
		return err
	}
	r.broadcast(r, changes...)
	if r.fromDir != r.toDir {
		r.keepDir(r.fromDir)
	}
	return nil
}

// relinkLocked gives the source its new name.
func (r *rename) relinkLocked() (err error) {
	if old := r.toDir.Child(r.toSegment); old != nil {
		r.table.Hold(r.toDir) // so that it is not collected with its last child
		defer r.table.Forget(r.toDir, 1)
		err = r.unlinkLocked(old)
	}
	r.table.Move(r.source, r.toDir, r.toSegment)
	r.source.Live.ctime = time.Now()
	touchLocked(r.fromDir)
	touchLocked(r.toDir)
	return err
}

// holdDraftLocked keeps all of a file's draft on local disk during the request.
func (r *rename) holdDraftLocked(n *node) error {
	d := n.Live.file.draft
	if r.afterwards = append(r.afterwards, d.Pin()); d.State().Dropped {
		return fmt.Errorf("%q: %w", d.State().Name, errBusy)
	}
	return nil
}

func (r *rename) moveFile() (changes []storedChange, err error) {
	n := r.source
	done := false
	r.locked(func() {
		// An earlier worker may have told the draft's journal, and not the inode table.
		// The draft may have been stored under the new name since.
		if done = r.replayed() && storedName(n) == r.to; done {
			r.logFault(r.relinkLocked())
		} else if n.Live.file != nil {
			err = r.holdDraftLocked(n)
		}
	})
	if done {
		return nil, nil
	}
	var src, old *azure.Blob
	if err == nil {
		src, err = r.currentBlob(n)
	}
	if err == nil && r.victim != nil {
		old, err = r.prepareRemoval(r.victim)
	}
	if err != nil {
		return nil, err
	}
	if src == nil {
		r.locked(func() { err = r.moveDraftLocked(old) })
		return nil, err
	}
	b, overtaken, err := r.tree.MoveFile(r, tree.FileMove{From: src, Ino: n.Ino, To: r.to, Old: old, Replace: r.replace, Replayed: r.replayed()})
	if err = r.onlyOnce(err); errors.Is(err, azure.ErrChanged) {
		if now, statErr := r.client.Stat(r, r.from); !r.replace && statErr == nil && now.ETag == src.ETag {
			return nil, syscall.EEXIST
		}
		r.markStale(n)
		return nil, syscall.ESTALE // on which the kernel looks both names up again
	} else if err != nil {
		return nil, err
	}
	r.locked(func() {
		changes = []storedChange{{Entry: r.tree.Record(tree.Of(b, time.Time{}))}, {Entry: r.tree.Record(tree.Entry{Name: r.from})}}
		r.logFault(r.setOwnVersionLocked(n, b, changes[0].At), r.relinkLocked())
	})
	if overtaken {
		r.invalidate(r.to)
		return changes[1:], nil
	}
	return changes, nil
}

// logFault logs the journal's errors. The rename has taken effect, so they do not fail it.
func (r *rename) logFault(errs ...error) {
	if err := errors.Join(errs...); err != nil {
		r.report("journal", r.to, err)
	}
}

// moveDraftLocked renames a file that was never stored, which takes no request.
// Its commit will replace old.
func (r *rename) moveDraftLocked(old *azure.Blob) error {
	n := r.source
	if n.Live.file == nil {
		return syscall.ESTALE
	}
	d := n.Live.file.draft
	props := d.State().Props
	props.Meta = props.Meta.WithInode(r.to, n.Ino)
	if err := d.Retarget(cache.Target{Name: r.to, Base: old, Overwrite: r.replace, Exclusive: !r.replace}, props); err != nil {
		return err
	}
	r.setBlobLocked(n, old, time.Now())
	r.logFault(r.relinkLocked())
	r.uploads.Renamed(n)
	return nil
}
