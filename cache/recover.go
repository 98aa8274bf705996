package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"blobfused/azure"
)

var errNoBase = errors.New("no mount can read the blob that the file was edited from")

// The states of an Entry.
const (
	StateOpen    = "open"
	StatePending = "pending"
	StateKept    = "kept"
)

// Entry is a change that is on local disk and not in storage.
type Entry struct {
	Draft          *Draft
	Scope          Scope
	Name, RenameTo string
	State, Reason  string
	Owned          bool // by a mount, which is writing or uploading it
	Size           int64
	Time           time.Time
}

// Entries lists the journal, oldest first.
func (c *Container) Entries() (entries []Entry) {
	for _, d := range c.allDrafts() {
		d.mu.Lock()
		h, owned := d.head, d.view != nil
		d.mu.Unlock()
		e := Entry{d, h.Scope, h.Name, h.RenameTo, StateOpen, "", owned, h.Size, cmp.Or(h.Closed, h.Time)}
		switch {
		case h.Kept != "":
			e.State, e.Reason = StateKept, h.Kept
		case h.Orphan || !h.Dirty:
			continue
		case !h.Closed.IsZero():
			if e.State = StatePending; !owned {
				e.Reason = "it waits for a writable mount of the same container and subdirectory"
			}
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return a.Time.Compare(b.Time) })
	return entries
}

// Adopt takes over the drafts that the mount had under an earlier worker, and
// the closed ones in its scope that have lost their mount. They come oldest first.
func (v *View) Adopt() (drafts []*Draft) {
	closed := map[*Draft]time.Time{}
	for _, d := range v.c.allDrafts() {
		d.mu.Lock()
		h := &d.head
		stray := h.Run != v.c.disk.run && h.Scope == v.scope
		if d.view == nil && !d.gone && h.Kept == "" && (stray || h.Owner == v.owner) {
			// Run stays as it is, so that a new worker still verifies the bytes.
			d.view, h.Owner = v, v.owner
			drafts, closed[d] = append(drafts, d), h.Closed
		}
		d.mu.Unlock()
	}
	slices.SortFunc(drafts, func(a, b *Draft) int { return closed[a].Compare(closed[b]) })
	return drafts
}

// BeginRename journals the rename of a directory. Discard the result once it is done.
func (v *View) BeginRename(from, to string) (*Draft, error) {
	d := v.newDraft(Target{Name: from})
	now := v.client.Now()
	d.head.RenameTo, d.head.Dirty, d.head.Time, d.head.Closed = to, true, now, now
	if err := d.begin(); err != nil {
		return nil, err
	}
	if err := d.log.Sync(); err != nil {
		d.Discard()
		return nil, err
	}
	return d, nil
}

// Salvage copies in the base if the cache has it, since storage may no longer.
func (d *Draft) Salvage(ctx context.Context) {
	if st := d.State(); st.UsesBase && st.Base.Size <= d.c.limit.Load()/4 && d.baseCached() {
		_ = d.Detach(ctx, func() bool { return true }) // an export says what is missing
	}
}

// Keep sets the draft aside for `blobfused recover`.
func (d *Draft) Keep(reason error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.head.Kept = cmp.Or(d.head.Kept, reason.Error())
	_ = d.saveDurablyLocked(d.unstageLocked()...) // nothing more can be done for it
	d.view, d.reader = nil, nil
}

func (d *Draft) baseCached() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.view != nil && d.view.Reader(d.head.Base).Cached()
}

// Revive makes a kept draft pending again, for the next Adopt in its scope.
func (d *Draft) Revive(ctx context.Context) error {
	d.mu.Lock()
	err := d.verifyLocked()
	if err == nil && d.head.Kept != "" {
		d.head.Kept, d.head.Failed, d.failure = "", "", nil
		d.head.Run, d.head.Owner = "", ""
	}
	d.mu.Unlock()
	if err != nil {
		return err
	}
	return cmp.Or(d.Close(ctx), d.Secure())
}

// Export writes the draft's bytes to out. via, if not nil, reads the unchanged
// parts from storage. What cannot be had is written as zeros, and reported.
func (d *Draft) Export(ctx context.Context, via *View, out io.Writer) error {
	d.mu.Lock()
	err, h := d.verifyLocked(), d.head
	d.mu.Unlock()
	if err != nil {
		return err
	}
	if h.RenameTo != "" {
		return errors.New("this entry is the rename of a directory, and holds no bytes")
	}
	var base *Reader
	if via != nil && h.Base != nil {
		base = via.Reader(h.Base)
	}
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	var missing int64
	for off := int64(0); ctx.Err() == nil; {
		n, own, err := d.readLocal(buf[:], off)
		if own != nil || errors.Is(err, errNoBase) {
			if err = errNoBase; base != nil {
				if _, err = base.ReadAt(ctx, buf[:n], off); errors.Is(err, azure.ErrChanged) {
					base, err = nil, errNoBase
				}
			}
		}
		if errors.Is(err, errNoBase) || errors.Is(err, errDropped) {
			clear(buf[:n])
			missing, err = missing+int64(n), nil
		}
		if err == nil && n > 0 {
			_, err = out.Write(buf[:n])
		}
		if err != nil {
			return err
		}
		if off += int64(n); n == 0 {
			break
		}
	}
	if missing > 0 {
		return fmt.Errorf("exported, but %d of the %d bytes are zeros in place of the real ones: they were only in storage, "+
			"where they have been replaced or no mount of the container can read them", missing, h.Size)
	}
	return context.Cause(ctx)
}
