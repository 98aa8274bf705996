package fs

import (
	"context"
	"fmt"
	"syscall"

	"blobfused/cache"
	"blobfused/fs/internal/upload"
)

// drafts joins a mount's nodes with their drafts, and decides what is next for
// each: to be uploaded, kept or discarded. It sends no request. The node table's
// lock guards it, since a node and its draft change together.
type drafts struct {
	*nodeTable
	uploads  *upload.Scheduler[*node]
	capacity func() int64 // of the cache

	draining bool          // the connection has ended
	refusal  error         // of an upload since then
	detached chan struct{} // closed when a draft ends; nil if nobody waits
}

// draftState is a node's draft.
type draftState struct {
	draft *cache.Draft
	users int // edits and commits under way, which keep the draft attached
}

func (d *drafts) attachLocked(n *node, draft *cache.Draft) {
	n.Draft, n.Live.file = draft.ID(), &draftState{draft: draft}
	d.drafted[n] = struct{}{}
	d.table.Save(n)
}

// detachLocked takes the draft from a node. It saves the table at once, or a new
// worker could find a node whose draft has been deleted.
func (d *drafts) detachLocked(n *node) {
	d.uploads.Cancel(n)
	n.Draft, n.Live.file = "", nil
	delete(d.drafted, n)
	d.table.Save(n)
	d.table.Collect(n)
	_ = d.table.Flush() // unlock tries again, and reports it
	if d.detached != nil {
		close(d.detached)
		d.detached = nil
	}
}

// useLocked returns the node's draft, or nil, and keeps it attached until doneLocked.
// A background upload of it is cancelled if storage falls silent, so that the caller
// need not wait behind it.
func (d *drafts) useLocked(n *node) *draftState {
	file := n.Live.file
	if file != nil {
		file.users++
		d.uploads.Yield(n)
	}
	return file
}

func (d *drafts) doneLocked(n *node, file *draftState) {
	if file != nil {
		file.users--
	}
	d.reconcileLocked(n)
}

// reconcileLocked schedules the upload of a node's draft, or keeps or discards the draft,
// as its state and the node's handles require. Call it whenever either has changed.
func (d *drafts) reconcileLocked(n *node) {
	file := n.Live.file
	if file == nil || file.users > 0 {
		return
	}
	st := file.draft.State()
	open, writers := n.Handles()
	switch {
	case st.Failed && (st.Acked || d.worthKeepingLocked(n)):
		d.keepLocked(n, n.Failure)
	case st.Failed, st.Orphan && open == 0:
		d.discardLocked(n)
	case st.Orphan:
	case !st.Dirty:
		// Once the blob holds another writer's bytes, readers have only the draft.
		if writers == 0 && (open == 0 || !st.Overtaken) {
			d.discardLocked(n)
		}
	case st.Closed || writers == 0:
		if d.o.WriteBack && !d.draining {
			d.uploads.Schedule(n, upload.WriteBack)
		} else {
			d.uploads.Schedule(n, upload.AtOnce)
		}
	case d.o.FlushInterval > 0:
		d.uploads.Schedule(n, upload.Interval)
	}
}

func (d *drafts) discardLocked(n *node) {
	draft := n.Live.file.draft
	d.detachLocked(n)
	draft.Discard()
}

// worthKeepingLocked reports whether to keep the earlier bytes of a file whose write
// failed. A file that filled the cache is not kept, as no later write would fit.
func (d *drafts) worthKeepingLocked(n *node) bool {
	bytes := n.Live.file.draft.DiskUse()
	filled := n.Failure == syscall.ENOSPC || n.Live.file.draft.State().Dropped
	return bytes > 0 && (!filled || bytes <= d.capacity()/4)
}

// failLocked makes sure that a file is never published, and that the mount shows
// what storage has instead.
func (d *drafts) failLocked(n *node, cause error) {
	n.Failure = errnoOf(cause)
	d.table.Save(n)
	if file := n.Live.file; file != nil {
		file.draft.Fail(cause)
	}
	d.supersedeLocked(n)
}

// refuseLocked handles a commit that failed for good. deferred says that no caller
// is waiting for the error, so the mount's next fsync reports it.
func (d *drafts) refuseLocked(n *node, cause error, deferred bool) {
	n.Failure = errnoOf(cause)
	if deferred {
		_ = d.table.SwapDeferredError(n.Failure) // the latest stands for all
		// Whoever made the file has left. To any other call it has been replaced.
		if n.Failure == syscall.EEXIST {
			n.Failure = syscall.ESTALE
		}
	}
	d.supersedeLocked(n)
	if !deferred && n.Live.file.draft.State().Size == 0 { // such as a lock file that lost its race
		d.discardLocked(n)
		return
	}
	d.keepLocked(n, cause)
}

// keepLocked sets a draft aside for `blobfused recover`.
func (d *drafts) keepLocked(n *node, cause error) {
	draft := n.Live.file.draft
	draft.Keep(cause)
	st := draft.State()
	if d.draining {
		d.refusal = fmt.Errorf("%q is not in storage; see `blobfused recover`: %w", st.Name, cause)
	}
	d.o.Log.Error("a file is kept on local disk; see `blobfused recover`", "name", st.Name, "id", n.Draft, "reason", st.Kept)
	d.detachLocked(n)
}

// drainLocked closes every handle, and starts every upload now.
func (d *drafts) drainLocked() {
	d.draining = true
	d.table.CloseAll()
	for n := range d.drafted {
		d.reconcileLocked(n)
		d.uploads.Hasten(n)
	}
}

// pendingLocked counts the files that are waiting for their upload.
func (d *drafts) pendingLocked() (pending int) {
	for n := range d.drafted {
		if st := n.Live.file.draft.State(); st.Dirty && !st.Orphan && (st.Closed || d.draining) {
			pending++
		}
	}
	return pending
}

// await waits until done returns true. It calls done under the lock, at the start
// and whenever a draft has ended.
func (d *drafts) await(ctx context.Context, done func() bool) error {
	for {
		d.mu.Lock()
		if done() {
			d.unlock()
			return nil
		}
		if d.detached == nil {
			d.detached = make(chan struct{})
		}
		detached := d.detached
		d.unlock()
		select {
		case <-detached:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
