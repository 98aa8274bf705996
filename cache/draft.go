package cache

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"blobfused/azure"
	"blobfused/cache/internal/life"
)

// Target says where a draft goes, and what it replaces.
type Target struct {
	Name string      `json:"name"`
	Base *azure.Blob `json:"base,omitempty"` // the commit is conditional on it; nil if there is no blob
	// Overwrite lets the next commit win over other writers, and Truncated every
	// later one too, as for a file opened with O_TRUNC.
	Truncated bool `json:"truncated,omitempty"`
	Overwrite bool `json:"overwrite,omitempty"`
	Exclusive bool `json:"exclusive,omitempty"` // O_EXCL: a conflict is ErrExists
}

func (t Target) condition() life.Condition {
	switch {
	case t.Exclusive:
		return life.Absent
	case t.Truncated:
		return life.Overwrite
	case t.Overwrite:
		return life.Replace
	}
	return life.Unchanged
}

// errRebased fails everything but appends, once a file's offsets are no longer the blob's.
var errRebased = fmt.Errorf("another writer changed the blob while this file was open, so it can only be appended to until it is opened again: %w", azure.ErrChanged)

// Draft is a file being written. A byte of it is in a chunk on local disk if it
// was written, else in the base if it is below head.BaseLen, else zero. Package
// life has its phases.
type Draft struct {
	*entry

	listing  gate       // held while the block list is fetched
	gate     gate       // held by one write, or across a commit, so that a blob is one state of the file
	securing sync.Mutex // held while the files are synced, so that a second caller waits too

	pins atomic.Int32

	// entry.mu guards the rest.
	chunks  map[int64]*chunk
	dropped bool    // some chunk is only in a staged block
	reader  *Reader // of head.Base
	blocks  blockList
	staging staging
	writer  writer

	grewFrom *azure.Blob // see GrewFrom
	answer   *Answer     // see Reuse

	unverified bool     // it was closed before a restart that may have been a power loss
	strays     []string // files that a damaged journal fails to name
}

// NewDraft starts a draft. keep says whether it begins with the base's bytes.
func (v *View) NewDraft(t Target, props azure.Props, keep bool) (*Draft, error) {
	s := life.State{Phase: life.Empty, Condition: t.condition()}
	if keep {
		s.Phase = life.Stored
	} else if t.Base == nil && s.Condition == life.Unchanged {
		s.Condition = life.AtEnd // a new file that nobody has written to has nothing to lose
	}
	d := newDraft(v.newEntry(t.Name, s))
	h := &d.head
	h.Base, h.Props = t.Base, props
	if keep {
		h.BaseLen, h.Size = t.Base.Size, t.Base.Size
		h.Time = cmp.Or(props.Meta.Attr().Mtime, t.Base.Modified)
	}
	if err := d.begin(); err != nil {
		return d, err
	}
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	d.c.journals[d.id] = d
	return d, nil
}

func newDraft(e *entry) *Draft {
	d := draftOn(e)
	e.allChunks = d.sortedLocked
	return d
}

func draftOn(e *entry) *Draft {
	return &Draft{entry: e, gate: newGate(), listing: newGate(), chunks: map[int64]*chunk{}}
}

// State is what a draft looks like at one moment. Its flags are all read off the
// draft's one phase and condition.
type State struct {
	Target
	Props azure.Props // without Mtime
	Size  int64
	Mtime time.Time

	Dirty     bool // it differs from the base
	Blank     bool // it was emptied or created, and not written since
	Closed    bool // nothing was written since Close
	Acked     bool // it holds bytes of a closed file that are not in storage
	Tried     bool // a commit was sent, and its fate is unknown
	UsesBase  bool
	Dropped   bool   // some bytes are only in blocks staged under Name
	Failed    bool   // a write failed, so it must never be published
	Overtaken bool   // the blob holds someone else's bytes, so Base is not what the draft shows
	Orphan    bool   // it has no name any more
	Gone      bool   // it was discarded
	Kept      string // why it was set aside, if it was

	RenameTo string // set if this is no file, but the journal of a directory's rename
}

// State describes the draft.
func (d *Draft) State() State {
	d.mu.Lock()
	defer d.mu.Unlock()
	h := &d.head
	s := State{
		Target: h.target(), Props: h.Props, Size: h.Size, Mtime: h.Time, RenameTo: h.RenameTo,
		Dirty: h.Phase.Unsaved(), Blank: h.Phase == life.Empty, Closed: !h.Closed.IsZero(),
		Failed: h.Phase == life.Failed, Orphan: h.Phase == life.Unlinked, Gone: h.Phase == life.Gone,
		Overtaken: h.Condition == life.Rebased, Tried: len(h.Attempts) > 0,
		Acked: h.Acked > 0, UsesBase: h.BaseLen > 0 && h.Base != nil, Dropped: d.dropped,
	}
	if h.Phase.SetAside() {
		s.Kept = h.Reason
	}
	return s
}

// DiskUse is how much of the cache the draft takes.
func (d *Draft) DiskUse() (bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, k := range d.chunks {
		bytes += k.cost
	}
	return bytes
}

// SetMetadata changes what the next commit stores. A zero mtime is left alone.
func (d *Draft) SetMetadata(m azure.Metadata, mtime time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.advanceLocked(life.SetAttr) {
		return cmp.Or(d.usableLocked(), errRebased)
	}
	d.head.Props.Meta = m
	if !mtime.IsZero() {
		d.head.Time = mtime
	}
	return d.saveDurablyLocked()
}

// Retarget points the draft at another name or version. If the draft uses its
// base, the new base must hold the same bytes.
func (d *Draft) Retarget(t Target, props azure.Props) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	h := &d.head
	var unstaged []*chunk
	if t.Name != h.Name {
		unstaged = d.unstageLocked()
	}
	switch condition := t.condition(); {
	case h.Phase == life.Unlinked && h.Name != "": // only O_TMPFILE ever gets a name
	case condition == h.target().condition() && h.Phase != life.Unlinked:
		d.advanceLocked(life.Miss)
	case condition.Wins():
		d.advanceLocked(life.MoveOver)
	default:
		d.advanceLocked(life.MoveNew)
	}
	h.Name, h.Props, h.Attempts = t.Name, props, nil
	if h.Condition == life.Rebased {
		d.aimAtLocked(t.Base)
	} else {
		d.setBaseLocked(t.Base)
	}
	return d.saveDurablyLocked(unstaged...)
}

// setBaseLocked makes b both what the draft reads from and what its commit replaces.
func (d *Draft) setBaseLocked(b *azure.Blob) {
	d.head.Base, d.head.Onto = b, nil
	d.reader, d.blocks, d.staging.ids = nil, blockList{}, nil
}

// aimAtLocked makes the commit replace b, while the draft goes on reading from its base.
func (d *Draft) aimAtLocked(b *azure.Blob) {
	d.head.Onto = &onto{b}
	d.blocks, d.staging.ids = blockList{}, nil
}

// Share notes that the file has a writer that may not have used O_TRUNC. The commit
// that stores the truncation still wins over other machines, but no later one does.
func (d *Draft) Share() {
	d.mu.Lock()
	defer d.mu.Unlock()
	before := d.head.State
	if d.advanceLocked(life.Share); d.head.State != before {
		_ = d.saveLocked() // the next record is then a snapshot, and has it
	}
}

// Fail makes sure that the draft is never published, after a write was refused.
func (d *Draft) Fail(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.usableLocked() == nil && d.advanceLocked(life.Fail) {
		d.failure, d.head.Reason = cause, cause.Error()
		_ = d.saveLocked() // a new worker that misses this still finds the draft unclosed
	}
}

// Orphan notes that the file was unlinked or replaced, so it is never uploaded.
func (d *Draft) Orphan() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.advanceLocked(life.Unlink)
	d.staging.abandon()
	err := d.saveDurablyLocked()
	d.head.Acked = 0
	return err
}

func (d *Draft) sortedLocked() []*chunk {
	chunks := make([]*chunk, 0, len(d.chunks))
	for _, k := range d.chunks {
		chunks = append(chunks, k)
	}
	slices.SortFunc(chunks, func(a, b *chunk) int { return cmp.Compare(a.Start, b.Start) })
	return chunks
}

// Discard ends the draft. What it has committed stays in the cache, so that
// reading a file back needs no download.
func (d *Draft) Discard() {
	d.mu.Lock()
	defer d.mu.Unlock()
	h := &d.head
	stored := d.view != nil && h.Base != nil && h.Phase == life.Stored && h.Condition != life.Rebased &&
		h.Size <= d.view.Capacity() // a larger file would only push out everything else
	if !d.removeLocked() {
		return
	}
	d.staging.abandon()
	d.writer.closeFile()
	var unwanted []*chunk
	for _, k := range d.chunks {
		if stored && k.Summed && k.isPrefix() && d.view.donate(h.Base, k, d.fileOf(k)) {
			k.Local = nil
			d.chargeChunkLocked(k)
		}
		if k.cost > 0 {
			unwanted = append(unwanted, k)
		} else {
			d.releaseLocked(k)
		}
	}
	d.deleteLocked(unwanted)
	for _, name := range d.strays {
		d.c.drafts.Remove(name)
	}
	d.chunks = nil
	if stored && d.c.store.Size() > d.view.Capacity() {
		d.view.spawn(d.c.room.Trim)
	}
}

// deleteAtOnce is the most chunks that Discard deletes before it returns.
const deleteAtOnce = 8

// deleteLocked deletes the chunks of a discarded draft. Each takes milliseconds, and
// Discard is called with a whole mount locked, so a large file's go in the background.
// If the worker dies first, the next one deletes them, as no journal names them.
func (d *Draft) deleteLocked(chunks []*chunk) {
	if len(chunks) <= deleteAtOnce || d.view == nil {
		for _, k := range chunks {
			d.releaseLocked(k)
		}
		return
	}
	done := d.view.transfer()
	d.view.spawn(func() {
		defer done()
		for _, k := range chunks {
			d.c.drafts.Remove(d.fileOf(k))
			d.mu.Lock()
			d.releaseLocked(k)
			d.mu.Unlock()
		}
	})
}
