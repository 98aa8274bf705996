package fs

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/cache"
)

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
				} else if n.Live.file != nil && n.Live.writers.mayInclude(in.Pid) {
					st = n.Live.file.draft.State()
				}
			}
		})
		if !st.Dirty || st.Blank && awaitsWrites(st, in.Pid, n.Ino) {
			return err
		}
		c.useKernelMtime(n)
		return c.close(n)
	})
}

// awaitsWrites says whether a close should leave a blank file uncommitted, until the
// next close or the last release. For `cmd > file`, a shell closes a duplicate of the
// descriptor before cmd writes. A commit then would show other machines an existing
// file empty, so one needs proof that this is no duplicate. For a new file it would
// only cost a request.
func awaitsWrites(st cache.State, pid uint32, ino uint64) bool {
	if st.Base != nil {
		return redirected(pid, ino) || !closedLast(pid, ino)
	}
	return !st.Exclusive && redirected(pid, ino)
}

// close makes a file safe: in storage or, with write-back, on local disk.
func (c *call) close(n *node) (err error) {
	var file *draftState
	c.locked(func() {
		if file = c.useLocked(n); n.Failure != 0 {
			err = n.Failure
		}
	})
	defer c.locked(func() { c.doneLocked(n, file) })
	if file == nil || err != nil {
		return err
	}
	// If the journal cannot be written, even a write-back mount commits now.
	err = file.draft.Close(c)
	if st := file.draft.State(); err == nil && c.o.WriteBack && !st.Dropped && !st.Orphan && file.draft.Secure() == nil {
		return c.writable()
	}
	return c.commit(n)
}

func (o ops) Fsync(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return o.serve("fsync", interrupt, &in.InHeader, func(c *call) error {
		n, err := c.node()
		if err != nil {
			return err
		}
		if !n.IsDir() {
			c.useKernelMtime(n)
			err = c.commit(n)
		}
		c.locked(func() {
			if deferred := c.table.SwapDeferredError(0); deferred != 0 && err == nil {
				err = deferred
			}
		})
		return err
	})
}

func (o ops) FsyncDir(interrupt <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return o.Fsync(interrupt, in)
}

// commit stores a file's draft, and waits for that. The upload goes on if the
// caller leaves.
func (c *call) commit(n *node) error { return c.awaitUpload(n, cache.Now, false) }

// awaitUpload runs an upload, and waits for as long as the caller does. optional
// says that the upload is cancelled if storage falls silent.
func (c *call) awaitUpload(n *node, when cache.Occasion, optional bool) error {
	result := make(chan error, 1)
	c.locked(func() {
		switch file := n.Live.file; {
		case n.Failure != 0:
			result <- n.Failure
		case file == nil || !file.draft.State().Dirty:
			result <- nil
		default:
			c.name = file.draft.State().Name
			job := uploadJob{Mount: c.Mount, node: n, file: c.useLocked(n), when: when}
			c.spawnLocked(func() {
				ctx, cancel := context.WithCancel(c.ctx)
				defer cancel()
				if optional {
					c.uploads.CancelOnSilence(ctx, cancel)
				}
				result <- job.run(ctx)
			})
		}
	})
	select {
	case err := <-result:
		return err
	case <-c.Done():
		return context.Cause(c)
	}
}

// uploadClosed runs before a change to a write-back file whose upload is pending.
// The change makes the draft a half-written file again, which a restart would keep
// and not publish. So the closed file is uploaded first, unless storage is silent.
func (c *call) uploadClosed(n *node, file *draftState) error {
	if st := file.draft.State(); !st.Closed || !st.Acked || st.Size == 0 || c.silent() {
		return nil
	}
	err := c.awaitUpload(n, cache.AfterClose, true)
	if c.Err() != nil {
		return err
	}
	if err == nil || c.retryable(err) {
		return nil
	}
	c.report("upload", c.name, err)
	return syscall.ESTALE // the closed file is kept, and an open with O_TRUNC starts again from what storage has
}

// inDoubt reports whether a closed file has a commit that may still be on its way,
// as from a worker that died. That could land after the file is removed or renamed,
// and bring it back. Committing again first makes the late request fail its condition.
func inDoubt(_ *node, st cache.State) bool { return st.Tried && st.Closed }

// claimStored runs store and then claim, whose nodes the call will remove or rename.
// To get its turn, a claim may cancel an upload and so put that commit in doubt. Then both run again.
func (c *call) claimStored(store func() error, claim func() (nodes []*node, release func(), err error)) (release func(), err error) {
	for first := true; ; first = false {
		if err := store(); err != nil {
			return nil, err
		}
		nodes, release, err := claim()
		if err != nil || !first || !slices.ContainsFunc(nodes, c.holdsDoubt) {
			return release, err
		}
		release()
	}
}

// holdsDoubt reports whether a file at or below top, which may be nil, is in doubt.
func (c *call) holdsDoubt(top *node) (doubt bool) {
	c.locked(func() {
		if top != nil && len(c.drafted) > 0 {
			walkLocked(top, "", func(n *node, _ string) {
				doubt = doubt || n.Live.file != nil && inDoubt(n, n.Live.file.draft.State())
			})
		}
	})
	return doubt
}

// storeFirst commits the files at or below a name that pick chooses.
func (c *call) storeFirst(dir uint64, segment string, pick func(*node, cache.State) bool) error {
	occasions := map[*node]cache.Occasion{}
	c.locked(func() {
		if top := c.childLocked(dir, segment); top != nil && len(c.drafted) > 0 {
			walkLocked(top, "", func(n *node, _ string) {
				if n.Live.file == nil {
					return
				}
				// A file that was closed earlier has no right to overwrite what came since.
				if st := n.Live.file.draft.State(); pick(n, st) && st.Closed {
					occasions[n] = cache.AfterClose
				} else if pick(n, st) {
					occasions[n] = cache.Now
				}
			})
		}
	})
	for n, when := range occasions {
		if err := c.awaitUpload(n, when, false); errors.Is(err, cache.ErrExists) {
			c.report("upload", c.name, err)
			return syscall.ESTALE // the name is someone else's file, which the kernel now looks up
		} else if err != nil {
			return err
		}
	}
	return nil
}
