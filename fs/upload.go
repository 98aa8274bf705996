package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs/internal/tree"
)

const (
	// maxUploads is how many closed files of a mount go up at once.
	maxUploads = 32
	retryDelay = time.Second
	// With write-back, a file waits this long for the rename that often follows,
	// unless it is one of a burst of files that have not been renamed.
	renameWait = time.Second
	burstWait  = 20 * time.Millisecond
	burstAfter = 4
)

// draftState is a node's draft, and the state of its upload. Mount.mu guards it.
type draftState struct {
	draft *cache.Draft
	users int // edits and commits under way

	timer *time.Timer // starts the upload that nobody waits for
	yield func()      // set while it runs
	late  bool        // an upload has failed, or the worker has changed
	cause error       // of Node.Failure, if this worker saw it
}

// giveWay keeps an upload that nobody waits for from holding up a caller in an outage.
func (f *draftState) giveWay() {
	if f.yield != nil {
		f.yield()
	}
}

// yielder returns a function that has ctx cancelled once storage is silent. Any
// sooner, a request that was cut off could still land after the next one.
func (m *Mount) yielder(ctx context.Context, cancel context.CancelFunc) func() {
	return sync.OnceFunc(func() {
		go func() {
			defer cancel()
			for ctx.Err() == nil && m.client.Silence() < outageAfter {
				time.Sleep(20 * time.Millisecond)
			}
		}()
	})
}

// burst is the files that were closed lately without a rename.
type burst struct {
	count   int
	at      time.Time
	waiting []*node
}

func (m *Mount) attachLocked(n *node, d *cache.Draft) {
	n.Draft, n.Live.file = d.ID(), &draftState{draft: d}
	m.drafted[n] = struct{}{}
	m.table.Save(n)
}

// detachLocked parts a node from its draft. A new worker must learn of that
// before the draft's files go.
func (m *Mount) detachLocked(n *node) {
	if t := n.Live.file.timer; t != nil {
		t.Stop()
	}
	n.Draft, n.Live.file = "", nil
	delete(m.drafted, n)
	m.table.Save(n)
	m.table.Collect(n)
	_ = m.table.Flush() // unlock tries again, and reports it
	m.settleLocked()
}

// failLocked makes sure that a file is never published, and that the mount shows
// what storage has instead.
func (m *Mount) failLocked(n *node, cause error) {
	n.Failure = errnoOf(cause)
	if m.table.Save(n); errors.Is(cause, azure.ErrChanged) {
		m.tree.Doubt(m.blobNameLocked(n))
	}
	if file := n.Live.file; file != nil {
		file.cause = cause
		file.draft.Fail(cause)
	}
	m.supersedeLocked(n)
}

// tendLocked does whatever is next for a node's draft. It is called after
// everything that may change that.
func (m *Mount) tendLocked(n *node) {
	file := n.Live.file
	if file == nil || file.users > 0 {
		return
	}
	st := file.draft.State()
	open, writers := n.Handles()
	switch {
	case st.Failed && !st.Orphan && (st.Acked || m.worthKeeping(n)):
		m.keepLocked(n, fmt.Errorf("a write failed: %w", cmp.Or(file.cause, error(n.Failure))))
	case st.Orphan && open > 0, writers > 0 && !st.Closed && !st.Failed:
	case st.Orphan, st.Failed, !st.Dirty:
		m.detachLocked(n)
		file.draft.Discard()
	case file.timer == nil:
		file.timer = time.AfterFunc(m.delayLocked(n), func() {
			m.locked(func() {
				if file.timer = nil; n.Live.file == file && file.users == 0 {
					m.uploadLocked(n, nil)
				}
			})
		})
	}
}

// worthKeeping decides about the earlier bytes of a file whose write failed. One
// that has filled the cache itself would keep every later write out.
func (m *Mount) worthKeeping(n *node) bool {
	bytes := n.Live.file.draft.DiskUse()
	filled := n.Failure == syscall.ENOSPC || n.Live.file.draft.State().Dropped
	return bytes > 0 && (!filled || bytes <= m.view.Capacity()/4)
}

func (m *Mount) delayLocked(n *node) time.Duration {
	switch {
	case n.Live.file.late:
		return retryDelay
	case !m.o.WriteBack || m.draining:
		return 0
	}
	b := &m.burst
	if time.Since(b.at) > renameWait {
		*b = burst{}
	}
	if b.count, b.at = b.count+1, time.Now(); b.count < burstAfter {
		b.waiting = append(b.waiting, n)
		return renameWait
	}
	for _, earlier := range b.waiting {
		m.hastenLocked(earlier)
	}
	b.waiting = nil
	return burstWait
}

func (m *Mount) hastenLocked(n *node) {
	if file := n.Live.file; file != nil && file.timer != nil && file.timer.Stop() {
		file.timer.Reset(0)
	}
}

// uploadLocked starts a commit. result is nil if nobody waits for it.
func (m *Mount) uploadLocked(n *node, result chan<- error) {
	file := n.Live.file
	ctx, cancel := context.WithCancel(m.ctx)
	want, when := claim{kind: changing}, cache.Now
	if result == nil {
		file.yield = m.yielder(ctx, cancel)
		if when, want.yield = cache.AfterClose, file.yield; file.late {
			when = cache.Late
		}
	}
	file.users++
	m.spawnLocked(func() {
		defer cancel()
		err := m.upload(ctx, n, file, want, when)
		passing := err != nil && m.passing(err)
		if err != nil && !passing {
			file.draft.Salvage(ctx)
		}
		if err != nil && (!passing || file.draft.State().Closed) {
			if diskErr := file.draft.Secure(); diskErr != nil {
				m.report("journal", file.draft.State().Name, diskErr)
			}
		}
		m.locked(func() {
			file.users--
			if result == nil {
				file.yield = nil
			}
			switch {
			case err == nil || passing:
				file.late = passing
			case n.Live.file == file && n.Failure == 0:
				m.refuseLocked(n, err, result == nil)
			case n.Failure != 0:
				err = n.Failure
			}
			m.tendLocked(n)
		})
		if result != nil {
			result <- err
		} else if err != nil {
			m.report("upload", file.draft.State().Name, err)
		}
	})
}

// passing says whether what failed is worth trying again.
func (m *Mount) passing(err error) bool {
	return !tree.Refused(err) && (m.o.Lease == nil || !m.o.Lease.Lost())
}

func (m *Mount) upload(ctx context.Context, n *node, file *draftState, want claim, when cache.Occasion) error {
	d := file.draft
	if when != cache.Now {
		if err := m.uploads.Acquire(ctx, 1); err != nil {
			return err
		}
		defer m.uploads.Release(1)
	}
	_, release, err := m.claimNode(ctx, n, want)
	if err != nil {
		return err
	}
	defer release()
	unopened := false
	m.locked(func() {
		_, writers := n.Handles()
		unopened = writers == 0
	})
	if unopened && d.Close(ctx) != nil { // the last release, after a truncation or an mmap
		when = cache.Now
	}
	b, err := d.Commit(ctx, when)
	if err != nil {
		return err
	}
	var change []news
	m.locked(func() {
		switch st := d.State(); {
		case n.Removed:
		case st.Overtaken:
			m.tree.Doubt(st.Name)
			m.setBlobLocked(n, nil, time.Time{})
			m.supersedeLocked(n)
		case b != nil && !sameVersion(b, n.Blob):
			e := m.tree.Record(tree.Of(b, time.Time{}))
			m.setBlobLocked(n, b, e.At)
			change = append(change, news{Entry: e})
			if _, named := m.pathLocked(n); !named {
				m.hearLocked(change[0])
			}
		}
	})
	m.announce(ctx, change...)
	return nil
}

// refuseLocked deals with a commit that will never work. unheard says that the
// file's close has already succeeded.
func (m *Mount) refuseLocked(n *node, cause error, unheard bool) {
	name := n.Live.file.draft.State().Name
	if errors.Is(cause, azure.ErrChanged) || errors.Is(cause, cache.ErrExists) {
		m.tree.Doubt(name)
	}
	if unheard {
		_ = m.table.SetUnheard(errnoOf(cause)) // the latest stands for all
	}
	n.Failure = errnoOf(cause)
	m.supersedeLocked(n)
	if d := n.Live.file.draft; !unheard && d.State().Size == 0 { // such as a lock file that lost its race
		m.detachLocked(n)
		d.Discard()
		return
	}
	m.keepLocked(n, cause)
}

// keepLocked sets a draft aside for `blobfused recover`.
func (m *Mount) keepLocked(n *node, cause error) {
	file := n.Live.file
	name := file.draft.State().Name
	if m.draining {
		m.refusal = fmt.Errorf("%q is not in storage; see `blobfused recover`: %w", name, cause)
	}
	m.o.Log.Error("a file is kept on local disk; see `blobfused recover`", "name", name, "id", n.Draft, "reason", cause)
	file.draft.Keep(cause)
	m.table.Save(n)
	m.detachLocked(n)
}
