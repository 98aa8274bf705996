package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"blobfused/cache"
	"blobfused/fs/internal/upload"
)

// resume joins the nodes of an earlier worker with their drafts.
func (m *Mount) resume() {
	m.mu.Lock()
	defer m.unlock()
	m.replaying = true
	byDraft := map[string]*node{}
	for n := range m.table.Nodes() {
		if n.Draft != "" {
			byDraft[n.Draft] = n
		}
		if n.Read && n.Blob != nil {
			m.view.Admit(n.Blob)
		}
	}
	m.adoptLocked(byDraft)
	// A draft that is in the journal and was not adopted has been kept, usually for a conflict.
	kept := map[string]syscall.Errno{}
	for _, e := range m.group.container.Entries() {
		kept[e.Draft.ID()] = syscall.ESTALE
	}
	for _, n := range byDraft {
		if n.Draft != "" && n.Live.file == nil { // its draft was kept, or lost with the cache folder
			n.Draft, n.Failure = "", cmp.Or(n.Failure, kept[n.Draft], syscall.EIO)
			m.table.Move(n, nil, "")
			m.table.Collect(n)
		}
	}
}

// adoptLocked takes over the journal's drafts and renames for this mount. A closed
// file that has no node gets one without a name, so it shows only once it is stored.
func (m *Mount) adoptLocked(byDraft map[string]*node) (adopted []*cache.Draft) {
	if m.o.ReadOnly {
		return nil
	}
	for _, journal := range m.view.AdoptRenames() {
		from, to, _ := journal.Describe()
		m.renames.retry(journal, from, to)
	}
	adopted = m.view.Adopt()
	for _, d := range adopted {
		st, n := d.State(), byDraft[d.ID()]
		switch {
		case n != nil:
			if st.Base != nil && !st.Overtaken {
				n.Blob = st.Base
			}
		case st.Closed:
			n = &node{Type: syscall.S_IFREG, Blob: st.Base}
			m.table.Add(n, nil, "")
		default: // the worker died before it saved the draft's node
			d.Discard()
			continue
		}
		m.attachLocked(n, d)
		if st.Failed && n.Failure == 0 {
			m.failLocked(n, errors.New("a write failed"))
		} else if st.Overtaken && !st.Dirty { // the worker died before it could take the name away
			m.setBlobLocked(n, nil, time.Time{})
			m.supersedeLocked(n)
		} else if st.Closed { // a request that is being replayed may rename or remove it first
			m.uploads.Schedule(n, upload.Retry)
		}
		if open, _ := n.Handles(); open > 0 && !st.Dirty && m.replaying {
			m.holdForReplayLocked(n)
		}
		m.reconcileLocked(n)
	}
	return adopted
}

// holdForReplayLocked keeps the bytes that an interrupted unlink had copied for an open
// file, until that request has run again.
func (m *Mount) holdForReplayLocked(n *node) {
	file := n.Live.file
	file.users++
	unpin := file.draft.Pin()
	m.afterReplay = append(m.afterReplay, func() {
		unpin()
		m.doneLocked(n, file)
	})
}

// awaitReplay ends the replay once the connection has run the last worker's requests again.
func (m *Mount) awaitReplay(k Kernel) {
	if connection, ok := k.(interface{ Replayed() <-chan struct{} }); ok {
		select {
		case <-connection.Replayed():
		case <-m.ctx.Done():
			return
		}
	}
	m.locked(m.endReplayLocked)
}

func (m *Mount) endReplayLocked() {
	for _, release := range m.afterReplay {
		release()
	}
	m.replaying, m.afterReplay = false, nil
}

// Replay uploads the closed files, and finishes the renames, that the journal
// holds for this mount's scope and that have lost their own mount. It waits for
// them, and fails if one is refused.
func (m *Mount) Replay(ctx context.Context) error {
	var adopted []*cache.Draft
	m.locked(func() {
		if m.draining {
			return
		}
		adopted = m.adoptLocked(nil)
		for n := range m.drafted {
			m.uploads.Hasten(n)
		}
	})
	awaitRenames := m.renames.hasten()
	var failure error
	err := m.await(ctx, func() bool {
		for ; len(adopted) > 0; adopted = adopted[1:] {
			st := adopted[0].State()
			if st.Kept != "" {
				failure = errors.Join(failure, fmt.Errorf("%q is still kept: %s", st.Name, st.Kept))
			} else if !st.Gone {
				return false
			}
		}
		return true
	})
	return errors.Join(failure, cmp.Or(err, awaitRenames(ctx)))
}
