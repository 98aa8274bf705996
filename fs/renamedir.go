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
)

// clockSlack is how much later than a rename a blob may seem to have been
// written, and still be taken along when the rename is finished afterwards.
const clockSlack = 2 * time.Second

// walkLocked visits n and every node below it, with its name.
func walkLocked(n *node, name string, visit func(*node, string)) {
	visit(n, name)
	for child := range n.Children() {
		walkLocked(child, name+"/"+child.Name(), visit)
	}
}

func (r *rename) moveDir() (changes []news, err error) {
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
	go func() { hierarchical <- r.client.Hierarchical(r) }()
	if !r.replayed() && r.unfinishedRename(r.from, r.to) == nil || r.replayed() && r.notBegun() {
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
			if !r.followLocked(n, name, moved[r.from+strings.TrimPrefix(name, r.to)], changes[0].At) {
				lost = append(lost, n)
			}
		})
		for _, n := range lost {
			r.supersedeLocked(n)
		}
	})
	return changes, nil
}

// followLocked moves a node on to b, its blob under the new name. It returns
// false if the node stood for a version that someone else had replaced.
func (r *rename) followLocked(n *node, name string, b *azure.Blob, at time.Time) bool {
	switch {
	case n.IsDir():
		r.setBlobLocked(n, b, at)
	case b != nil:
		r.logFault(r.advanceLocked(n, b, at))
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

func (m *Mount) recordMove(from, to string, marker *azure.Blob) []news {
	m.tree.Wipe(from + "/")
	m.tree.Wipe(to + "/")
	changes := []news{{Entry: m.tree.Record(tree.Entry{Name: to, Dir: true, Blob: marker})}, {Entry: m.tree.Record(tree.Entry{Name: from})}}
	if marker == nil {
		m.tree.Doubt(from) // it may have hidden a file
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
	if errors.Is(err, azure.ErrChanged) {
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
	journal := r.unfinishedRename(r.from, r.to)
	begun := journal != nil
	if begun { // this call carries it on
		r.locked(func() { delete(r.renames, journal) })
	} else {
		var err error
		if journal, err = r.view.BeginRename(r.from, r.to); err != nil {
			return err
		}
	}
	err := r.tree.MoveDir(r, tree.DirMove{From: r.from, To: r.to, Moved: func(from, to *azure.Blob) {
		if from.Name == r.from || sameVersion(known[from.Name], from) {
			moved[from.Name] = to
		}
	}})
	if err == nil && r.replayed() {
		err = r.findMoved(known, moved)
	}
	r.locked(func() { r.endRenameLocked(journal, err, begun || errors.Is(err, tree.ErrSplit)) })
	return err
}

// notBegun says whether the first run of a replayed rename had yet to change anything.
func (r *rename) notBegun() bool {
	if r.unfinishedRename(r.from, r.to) != nil {
		return false
	}
	r.tree.Doubt(r.from)
	e, _, err := r.tree.Lookup(r, r.from)
	return err != nil || e.Exists()
}

// clearDestination refuses a directory that holds anything, whoever made it.
func (r *rename) clearDestination() error {
	if r.victim != nil {
		return r.emptyDir(r.victim, r.to)
	}
	r.tree.Doubt(r.to)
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

// unfinishedRename returns the journal of a rename that was cut short, or nil.
func (m *Mount) unfinishedRename(from, to string) (journal *cache.Draft) {
	m.locked(func() {
		for d := range m.renames {
			if st := d.State(); st.Name == from && st.RenameTo == to {
				journal = d
			}
		}
	})
	return journal
}

// endRenameLocked settles the journal of a rename that ended with err. split
// says that something is under the new name.
func (m *Mount) endRenameLocked(journal *cache.Draft, err error, split bool) {
	delete(m.renames, journal)
	switch {
	case err == nil || !split:
		journal.Discard()
	case m.passing(err) || errors.Is(err, syscall.EINTR):
		m.finishRenameLocked(journal, retryDelay)
	default:
		if journal.Keep(err); m.draining {
			m.refusal = err
		}
	}
	m.settleLocked()
}

// finishRenameLocked carries on with a rename that nobody waits for any more.
func (m *Mount) finishRenameLocked(journal *cache.Draft, delay time.Duration) {
	var timer *time.Timer
	ours := func() (ok bool) {
		m.locked(func() { ok = m.renames[journal] == timer })
		return ok
	}
	timer = time.AfterFunc(delay, func() {
		m.locked(func() { m.spawnLocked(func() { m.finishRename(journal, ours) }) })
	})
	m.renames[journal] = timer
}

func (m *Mount) finishRename(journal *cache.Draft, ours func() bool) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	st := journal.State()
	release, err := m.claims.acquire(ctx, &claim{kind: moving, names: []string{st.Name, st.RenameTo}, yield: m.yielder(ctx, cancel)})
	if err == nil {
		defer release()
	}
	if !ours() {
		return
	}
	if err == nil {
		err = m.tree.MoveDir(ctx, tree.DirMove{From: st.Name, To: st.RenameTo, Before: st.Mtime.Add(clockSlack), Moved: func(_, _ *azure.Blob) {}})
	}
	var changes []news
	m.locked(func() {
		if err == nil {
			changes = m.recordMove(st.Name, st.RenameTo, nil)
			m.tree.Doubt(st.RenameTo)
			m.hearLocked(changes[1])
			changes = changes[1:]
		}
		m.endRenameLocked(journal, err, true)
	})
	if m.announce(ctx, changes...); err != nil {
		m.report("rename", st.Name, err)
	}
}
