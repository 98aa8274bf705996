package fs

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"time"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs/internal/tree"
	"blobfused/internal/fate"
)

// walkLocked visits n and every node below it, with its name.
func walkLocked(n *node, name string, visit func(*node, string)) {
	visit(n, name)
	for child := range n.Children() {
		walkLocked(child, name+"/"+child.Name(), visit)
	}
}

func (r *rename) moveDir() (changes []storedChange, err error) {
	// moved holds, for each blob that has a node, what the rename made of it.
	moved := map[string]*azure.Blob{}
	known := map[string]*azure.Blob{}
	var drafted []*node
	r.locked(func() {
		walkLocked(r.source, r.from, func(n *node, name string) {
			if known[name] = n.Blob; n.Live.file != nil {
				err = errors.Join(err, r.holdDraftLocked(n))
				drafted = append(drafted, n)
			}
		})
	})
	for _, n := range drafted {
		var b *azure.Blob
		if err == nil {
			b, err = r.currentBlob(n)
		}
		if b != nil {
			known[b.Name] = b
		}
	}
	if err != nil {
		return nil, err
	}
	// The kind of account is asked for once, alongside the check.
	hierarchical := make(chan bool, 1)
	go func() { hierarchical <- r.client.IsRealDirectory(r, r.from) }()
	if _, begun := r.renames.find(r.from, r.to); !r.replayed() && !begun || r.replayed() && r.notBegun() {
		err = r.clearDestination()
	}
	move := r.moveBlobs
	if <-hierarchical {
		move = r.moveRealDir
	}
	if err == nil {
		err = move(known, moved)
	}
	if err != nil {
		return nil, err
	}
	r.locked(func() {
		changes = r.recordMove(r.from, r.to, moved[r.from])
		r.logFault(r.relinkLocked())
		var lost []*node
		walkLocked(r.source, r.to, func(n *node, name string) {
			if !r.renameNodeLocked(n, name, moved[r.from+strings.TrimPrefix(name, r.to)], changes[0].At) {
				lost = append(lost, n)
			}
		})
		for _, n := range lost {
			r.supersedeLocked(n)
		}
	})
	return changes, nil
}

// renameNodeLocked moves a node to b, its blob under the new name. It returns
// false if the node stood for a version that someone else had replaced.
func (r *rename) renameNodeLocked(n *node, name string, b *azure.Blob, at time.Time) bool {
	switch {
	case n.IsDir():
		r.setBlobLocked(n, b, at)
	case b != nil:
		r.logFault(r.setOwnVersionLocked(n, b, at))
	case n.Live.file != nil: // new, or about to lose its conflict
		st := n.Live.file.draft.State()
		st.Name, st.Props.Meta = name, st.Props.Meta.WithInode(name, n.Ino)
		r.logFault(n.Live.file.draft.Retarget(st.Target, st.Props))
		return st.Dirty || st.Base != nil && st.Base.Name == name
	default:
		return false
	}
	return true
}

func (m *Mount) recordMove(from, to string, marker *azure.Blob) []storedChange {
	m.tree.InvalidatePrefix(from + "/")
	m.tree.InvalidatePrefix(to + "/")
	changes := []storedChange{{Entry: m.tree.Record(tree.Entry{Name: to, Dir: true, Blob: marker})}, {Entry: m.tree.Record(tree.Entry{Name: from})}}
	if marker == nil {
		m.tree.Invalidate(from) // it may have hidden a file
	}
	return changes
}

// moveRealDir renames a directory of an account with a hierarchical namespace.
// The blobs in it keep their ETags; if one does not, it reads as replaced.
func (r *rename) moveRealDir(known, moved map[string]*azure.Blob) error {
	var err error
	if r.victim != nil && (!r.replayed() || r.notBegun()) {
		err = r.deleteMarker(r.victim, r.to)
	}
	if err == nil {
		err = r.client.Rename(r, r.from, r.to, false)
	}
	if conflict, ok := errors.AsType[*azure.Conflict](err); ok && conflict.Fate == fate.Unknown {
		return r.onlyOnce(err)
	} else if errors.Is(err, azure.ErrChanged) {
		return syscall.EEXIST
	} else if err != nil && (!r.replayed() || !errors.Is(err, azure.ErrNotFound)) {
		return err
	}
	for name, old := range known {
		if old != nil {
			b := *old
			b.Name, moved[name] = r.to+strings.TrimPrefix(name, r.from), &b
		}
	}
	if marker, err := r.client.Stat(r, r.to); err == nil {
		moved[r.from] = marker
	}
	return nil
}

// moveBlobs renames a directory blob by blob, under a journal entry from which
// the rename is finished if it is cut short.
func (r *rename) moveBlobs(known, moved map[string]*azure.Blob) error {
	journal, begun := r.renames.find(r.from, r.to) // then this call carries it on
	if !begun {
		var err error
		// An exclusive mount forces no write, so the copy of the marker cannot replace the old one.
		if r.o.Lease != nil && r.victim != nil && (!r.replayed() || r.notBegun()) {
			err = r.deleteMarker(r.victim, r.to)
		}
		if err == nil {
			journal, err = r.view.NewRename(r.from, r.to)
		}
		if err != nil {
			return err
		}
	}
	// Even a replay moves blobs of any age: the new worker may have just stored a pending file there.
	err := r.tree.MoveDir(r, tree.DirMove{From: r.from, To: r.to, Moved: func(from, to *azure.Blob) {
		if from.Name == r.from || sameVersion(known[from.Name], from) {
			moved[from.Name] = to
		}
	}})
	if err == nil && r.replayed() {
		err = r.findMoved(known, moved)
	}
	if begun || errors.Is(err, tree.ErrSplit) {
		r.endRename(journal, err)
	} else { // it is done, or has changed nothing
		r.renames.end(journal, nil)
	}
	return err
}

// notBegun says whether the first run of a replayed rename had yet to change anything.
func (r *rename) notBegun() bool {
	if _, begun := r.renames.find(r.from, r.to); begun {
		return false
	}
	r.tree.Invalidate(r.from)
	e, _, err := r.tree.Lookup(r, r.from)
	return err != nil || e.Exists()
}

// clearDestination refuses a directory that holds anything, whoever made it.
func (r *rename) clearDestination() error {
	if r.victim != nil {
		return r.emptyDir(r.victim, r.to)
	}
	r.tree.Invalidate(r.to)
	e, _, err := r.tree.Lookup(r, r.to)
	if err == nil && e.Exists() {
		return syscall.ESTALE // on which the kernel looks it up again
	}
	return err
}

// findMoved recognises the copies that an earlier worker made.
func (r *rename) findMoved(known, moved map[string]*azure.Blob) error {
	if marker, err := r.client.Stat(r, r.to); err == nil {
		moved[r.from] = marker
	}
	for q := (azure.Query{Prefix: r.to + "/", Flat: true}); ; {
		page, err := r.client.List(r, q)
		for _, b := range page.Blobs {
			if name := r.from + strings.TrimPrefix(b.Name, r.to); known[name] != nil && b.Follows(known[name]) {
				moved[name] = b
			}
		}
		if q.Marker = page.Next; err != nil || q.Marker == "" {
			return err
		}
	}
}

// endRename retries, keeps or discards the journal of a rename that has put
// something under the new name.
func (m *Mount) endRename(journal *cache.Rename, err error) {
	if err != nil && (m.retryable(err) || errors.Is(err, syscall.EINTR)) {
		from, to, _ := journal.Describe()
		m.renames.retry(journal, from, to)
		return
	}
	m.renames.end(journal, err)
}

// finishRename carries on with a rename that nobody waits for any more.
func (m *Mount) finishRename(ctx context.Context, journal *cache.Rename) {
	from, to, began := journal.Describe()
	release, err := m.claims.acquire(ctx, &claim{kind: moving, names: []string{from, to}, yield: func() { m.renames.retries.Yield(journal) }})
	if err == nil {
		defer release()
	}
	if !m.renames.has(journal) { // a caller has finished it
		return
	}
	if err == nil {
		// The old name may have been put to a new use, so later blobs stay behind.
		err = m.tree.MoveDir(ctx, tree.DirMove{From: from, To: to, Before: began.Add(fate.ClockMargin), Moved: func(_, _ *azure.Blob) {}})
	}
	if err != nil {
		m.endRename(journal, err)
		m.report("rename", from, err)
		return
	}
	var gone storedChange
	m.locked(func() {
		gone = m.recordMove(from, to, nil)[1]
		m.tree.Invalidate(to)
		m.applyChangeLocked(gone)
	})
	m.endRename(journal, nil)
	m.broadcast(ctx, gone)
}
