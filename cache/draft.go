package cache

import (
	"cmp"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"blobfused/azure"
	"blobfused/cache/internal/journal"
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

// Draft is a file being written. A byte of it is in a chunk on local disk if it
// was written, else in the base if it is below head.BaseLen, else zero.
type Draft struct {
	c  *Container
	id string

	listing gate // held while the base's block list is fetched
	gate    gate // held by one write, or across a commit, so that a blob is one state of the file

	pins atomic.Int32

	mu      sync.Mutex // never held across a request
	view    *View      // nil while no mount owns the draft
	head    head
	chunks  map[int64]*chunk
	log     journal.Log[record]
	logCost int64
	edits   uint64 // moves with every change of content
	failure error  // why head.Failed is set, if this worker saw it
	gone    bool
	reader  *Reader // of head.Base
	blocks  blockList
	staging staging

	unverified bool     // it was closed before a restart that may have been a power loss
	strays     []string // files that a damaged journal fails to name
}

// NewDraft starts a draft. keep says whether it begins with the base's bytes.
func (v *View) NewDraft(t Target, props azure.Props, keep bool) (*Draft, error) {
	d := v.newDraft(t)
	d.head.Props, d.head.Dirty, d.head.Blank = props, !keep, !keep
	if keep {
		d.head.BaseLen, d.head.Size = t.Base.Size, t.Base.Size
		d.head.Time = cmp.Or(props.Meta.Attr().Mtime, t.Base.Modified)
	}
	return d, d.begin()
}

func (v *View) newDraft(t Target) *Draft {
	d := v.c.newDraft(strings.ToLower(rand.Text()[:12]))
	d.view = v
	d.head = head{Run: v.c.disk.run, Owner: v.owner, Scope: v.scope, Unit: chunkUnit(v.Capacity()), Target: t, Time: time.Now()}
	return d
}

func (c *Container) newDraft(id string) *Draft {
	d := &Draft{c: c, id: id, gate: newGate(), listing: newGate(), chunks: map[int64]*chunk{}}
	d.log = journal.Log[record]{Folder: c.drafts, Name: id + journalSuffix}
	return d
}

// begin writes the first record. It takes room that the caller has reserved
// with MakeRoom, or a page too much.
func (d *Draft) begin() error {
	d.c.account(0, 1)
	if err := d.saveLocked(); err != nil {
		d.c.account(0, -1)
		return err
	}
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	d.c.journals[d.id] = d
	return nil
}

// ID names the draft in the journal.
func (d *Draft) ID() string { return d.id }

// State is what a draft looks like at one moment.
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
	Overtaken bool   // its commit was replaced before the reply came, so Base is someone else's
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
	return State{
		Target: h.Target, Props: h.Props, Size: h.Size, Mtime: h.Time,
		Dirty: h.Dirty, Blank: h.Blank, Closed: !h.Closed.IsZero(), Acked: h.Acked > 0, UsesBase: h.BaseLen > 0,
		Dropped: h.Dropped, Failed: h.Failed != "", Orphan: h.Orphan,
		Overtaken: h.Overtaken, Tried: h.Tried, Gone: d.gone, Kept: h.Kept, RenameTo: h.RenameTo,
	}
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
	var unstaged []*chunk
	if t.Name != d.head.Name {
		unstaged = d.unstageLocked()
	}
	d.head.Orphan = d.head.Orphan && d.head.Name != "" // O_TMPFILE's first name
	d.head.Target, d.head.Props, d.head.Tried = t, props, false
	d.reader, d.blocks = nil, blockList{}
	return d.saveDurablyLocked(unstaged...)
}

// Share makes every commit conditional that depends on stored bytes.
func (d *Draft) Share() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if h := &d.head; h.Truncated {
		h.Truncated, h.Overwrite = false, h.BaseLen == 0
		_ = d.saveLocked() // the next record is then a snapshot, and has it
	}
}

// saveDurablyLocked keeps a closed draft as safe as Close left it.
func (d *Draft) saveDurablyLocked(changed ...*chunk) error {
	if err := d.saveLocked(changed...); err != nil || d.head.Acked == 0 {
		return err
	}
	return d.log.Sync()
}

// usableLocked says why the draft takes no more writes or commits.
func (d *Draft) usableLocked() error {
	switch {
	case d.failure != nil:
		return d.failure
	case d.head.Failed != "" || d.head.Kept != "":
		return errors.New(cmp.Or(d.head.Failed, d.head.Kept))
	case d.gone:
		return errors.New("the draft was discarded")
	}
	return nil
}

// Fail makes sure that the draft is never published, after a write was refused.
func (d *Draft) Fail(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.usableLocked() == nil {
		d.failure, d.head.Failed, d.head.Dirty = cause, cause.Error(), true
		d.head.Closed = time.Time{}
		_ = d.saveLocked() // a new worker that misses this still finds the draft unclosed
	}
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
	if d.gone {
		return
	}
	d.gone = true
	d.staging.abandon()
	d.c.drafts.Remove(d.log.Name)
	h := &d.head
	for _, k := range d.chunks {
		stored := d.view != nil && h.Base != nil && !h.Dirty && !h.Orphan && !h.Overtaken && k.Summed && k.isPrefix()
		if stored && d.view.donate(h.Base, k.Local[0], d.fileOf(k), k.Sum) {
			k.Local = nil
			d.chargeLocked(k)
		}
		d.releaseLocked(k)
	}
	for _, name := range d.strays {
		d.c.drafts.Remove(name)
	}
	d.chunks = nil
	d.c.mu.Lock()
	defer d.c.mu.Unlock()
	delete(d.c.journals, d.id)
	d.c.accountLocked(-d.logCost, -1)
}
