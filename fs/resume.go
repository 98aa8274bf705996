package fs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"blobfused/cache"
)

// resume joins the nodes of an earlier worker with their drafts.
func (m *Mount) resume() {
	m.mu.Lock()
	defer m.unlock()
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
	for _, n := range byDraft {
		if n.Draft != "" && n.Live.file == nil { // its draft was kept, or lost with the cache folder
			if n.Draft = ""; n.Failure == 0 {
				n.Failure = syscall.EIO
			}
			m.table.Move(n, nil, "")
			m.table.Collect(n)
		}
	}
}

// adoptLocked takes on what the journal has for this mount. A closed file with
// no node gets one without a name, so it shows once it is in storage.
func (m *Mount) adoptLocked(byDraft map[string]*node) (adopted []*cache.Draft) {
	if m.o.ReadOnly {
		return nil
	}
	adopted = m.view.Adopt()
	for _, d := range adopted {
		st, n := d.State(), byDraft[d.ID()]
		switch {
		case st.RenameTo != "":
			m.finishRenameLocked(d, resumeGrace)
			continue
		case n != nil:
			if st.Base != nil && !st.Overtaken {
				n.Blob = st.Base
			}
		case st.Closed:
			n = &node{Type: syscall.S_IFREG, Blob: st.Base}
			m.table.Add(n, nil, "")
		default: // the worker died between making it and saying so
			d.Discard()
			continue
		}
		m.attachLocked(n, d)
		if n.Live.file.late = true; st.Failed && n.Failure == 0 {
			m.failLocked(n, errors.New("a write failed"))
		}
		if open, _ := n.Handles(); open > 0 && !st.Dirty {
			m.holdForReplayLocked(n)
		}
		m.tendLocked(n)
	}
	return adopted
}

// holdForReplayLocked keeps the bytes that a cut-off unlink had copied for an open file.
func (m *Mount) holdForReplayLocked(n *node) {
	file := n.Live.file
	file.users++
	unpin := file.draft.Pin()
	time.AfterFunc(resumeGrace, func() {
		m.locked(func() {
			unpin()
			file.users--
			m.tendLocked(n)
		})
	})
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
			if n.Live.file.late {
				m.hastenLocked(n)
			}
		}
		for _, d := range adopted {
			if timer := m.renames[d]; timer != nil && timer.Stop() {
				timer.Reset(0)
			}
		}
	})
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
	return errors.Join(failure, err)
}
