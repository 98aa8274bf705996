package cache

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"blobfused/azure"
	"blobfused/cache/internal/journal"
	"blobfused/cache/internal/span"
)

const journalSuffix = ".journal"

// record is one line of a draft's journal. It replaces the head and some chunks,
// or notes one write.
type record struct {
	Head   *head    `json:"head,omitempty"`
	Chunks []*chunk `json:"chunks,omitempty"`
	Write  *written `json:"write,omitempty"`
}

// head is all of a draft's lasting state but its chunks.
type head struct {
	Run   string `json:"run"`
	Owner string `json:"owner"` // the mount
	Scope Scope  `json:"scope"`
	Unit  int64  `json:"unit"`

	Target
	RenameTo string      `json:"rename_to,omitempty"`
	Props    azure.Props `json:"props"`
	BaseLen  int64       `json:"base_len,omitempty"` // how much of the base no truncation has cut off
	Size     int64       `json:"size"`
	Time     time.Time   `json:"time"`

	Dirty     bool      `json:"dirty,omitempty"`
	Blank     bool      `json:"blank,omitempty"`
	Closed    time.Time `json:"closed,omitzero"` // on the service's clock
	Acked     int64     `json:"acked,omitempty"` // one more than the size at a durable Close
	Tried     bool      `json:"tried,omitempty"` // a commit was sent, and its fate is unknown
	IDLength  int       `json:"id_length,omitempty"`
	Dropped   bool      `json:"dropped,omitempty"`
	Overtaken bool      `json:"overtaken,omitempty"`
	Orphan    bool      `json:"orphan,omitempty"`
	Failed    string    `json:"failed,omitempty"`
	Kept      string    `json:"kept,omitempty"`
	Damaged   bool      `json:"damaged,omitempty"`
}

// written is a write within one chunk.
type written struct {
	span.Span
	Time int64 `json:"t"` // Unix nanoseconds; 0 if the bytes were only copied from the base
}

func (d *Draft) saveLocked(changed ...*chunk) error {
	return d.appendLocked(record{Head: &d.head, Chunks: changed})
}

func (d *Draft) appendLocked(r record) error {
	if d.gone {
		return nil
	}
	err := d.log.Append(r, func() record { return record{Head: &d.head, Chunks: d.sortedLocked()} })
	if cost := pages(d.log.Size()); err == nil && cost != d.logCost {
		d.c.account(cost-d.logCost, 0)
		d.logCost = cost
	}
	return err
}

// noteLocked applies a write to the draft's state, live or from the journal.
func (d *Draft) noteLocked(w written) *chunk {
	start := chunkAt(d.head.Unit, w.Start).Start
	k := d.chunks[start]
	if k == nil {
		k = &chunk{Start: start}
		d.chunks[start] = k
	}
	k.Local.Add(w.Start, w.End)
	k.Summed, k.synced = false, false
	if w.Time != 0 {
		k.Dirty.Add(w.Start, w.End)
		k.Block = ""
		k.edits++
		d.head.Size = max(d.head.Size, w.End)
		d.head.Blank = false
		d.touchLocked(time.Unix(0, w.Time))
	}
	return k
}

func (d *Draft) touchLocked(now time.Time) {
	d.edits++
	d.head.Time, d.head.Dirty, d.head.Closed = now, true, time.Time{}
}

// replay rebuilds the draft from its records, which are not trusted to make sense.
func (d *Draft) replay(records []record) error {
	for _, r := range records {
		if r.Head != nil {
			d.head = *r.Head
		}
		h := &d.head
		if h.Unit < page || h.Unit > maxBlockSize || h.Size < 0 || h.Size > MaxSize || h.BaseLen < 0 || h.BaseLen > h.Size ||
			h.BaseLen > 0 && (h.Base == nil || h.BaseLen > h.Base.Size) {
			d.head.Size, d.head.BaseLen = 0, 0
			return journal.ErrDamaged
		}
		for _, k := range r.Chunks {
			if k == nil || !d.fits(k.Start, k.Local) || !d.fits(k.Start, k.Dirty) {
				return journal.ErrDamaged
			}
			if d.chunks[k.Start] = k; len(k.Local)+len(k.Dirty) == 0 {
				delete(d.chunks, k.Start)
			}
		}
		if w := r.Write; w != nil {
			if w.Start < 0 || !d.fits(chunkAt(h.Unit, w.Start).Start, span.Set{w.Span}) {
				return journal.ErrDamaged
			}
			d.noteLocked(*w)
		}
	}
	return nil
}

// fits says whether set is in order, and within the chunk at start.
func (d *Draft) fits(start int64, set span.Set) bool {
	whole := chunkAt(d.head.Unit, start)
	from := start
	for _, s := range set {
		if s.Start < from || s.End <= s.Start || s.End > whole.End {
			return false
		}
		from = s.End + 1
	}
	return start >= 0 && start < MaxSize && whole.Start == start
}

// loadDrafts reads the journals, and deletes the files that none of them names.
func (c *Container) loadDrafts() error {
	names, err := c.drafts.Names()
	if err != nil {
		return err
	}
	named := map[string]bool{}
	for _, name := range names {
		if id, ok := strings.CutSuffix(name, journalSuffix); ok {
			c.loadDraft(id, named)
		}
	}
	for _, name := range names {
		id, _, _ := strings.Cut(name, ".")
		d := c.journals[id]
		switch {
		case named[name]:
		case d != nil && d.head.Damaged:
			d.strays = append(d.strays, name)
		default:
			c.drafts.Remove(name)
		}
	}
	return nil
}

func (c *Container) loadDraft(id string, named map[string]bool) {
	d := c.newDraft(id)
	records, err := d.log.Load()
	err = errors.Join(err, d.replay(records))
	h := &d.head
	earlier := h.Run != c.disk.run
	if err == nil && earlier && h.Kept == "" && (h.Orphan || !h.Dirty) {
		return // nothing in it is wanted
	}
	switch {
	case err != nil: // the file stays as it is, for a newer release or for a person
		h.Kept, h.Damaged = strings.ReplaceAll(err.Error(), "\n", "; "), true
	case earlier && h.Kept == "" && h.Closed.IsZero():
		h.Kept = "it was still being written when the supervisor stopped"
	}
	if earlier && h.Kept != "" {
		c.disk.log.Warn("a file is kept unpublished; see `blobfused recover`", "id", id, "name", h.Name, "reason", h.Kept)
	}
	d.unverified = earlier && !h.Closed.IsZero()
	d.logCost = max(page, pages(d.log.Size()))
	c.account(d.logCost, 1)
	named[d.log.Name] = true
	for _, k := range d.chunks {
		d.chargeLocked(k)
		named[d.fileOf(k)] = len(k.Local) > 0
	}
	c.journals[id] = d
}

// verifyLocked checks a closed draft that may have been through a power loss.
// Such a draft has no writer, and drops no chunk.
func (d *Draft) verifyLocked() error {
	if d.head.Damaged {
		return fmt.Errorf("%q cannot be used: %s", d.head.Name, d.head.Kept)
	}
	if !d.unverified {
		return nil
	}
	for _, k := range d.sortedLocked() {
		if len(k.Local) == 0 {
			continue
		}
		if sum, err := d.sumUnlocked(k); err != nil || !k.Summed || sum != k.Sum {
			d.head.Kept, d.head.Damaged = "its bytes on local disk are damaged", true
			_ = d.saveLocked() // else the next start finds it out again
			return d.verifyLocked()
		}
	}
	d.unverified = false
	return nil
}
