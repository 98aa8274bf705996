package cache

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"blobfused/azure"
)

// ErrExists is what the loser of an exclusive create gets.
var ErrExists = errors.New("someone else created the file first")

// maxAttempts bounds how often a commit starts over after another writer
// discarded its blocks.
const maxAttempts = 8

// Occasion is the reason for a commit.
type Occasion int

const (
	// Now is a close or fsync that waits for the result.
	Now Occasion = iota
	// AfterClose commits only if nothing was written since Close, and overwrites
	// no blob that is surely newer than that.
	AfterClose
	// Late is AfterClose long after, and overwrites only a blob that is surely older.
	Late
)

// Commit makes the draft the blob, and returns the version in storage. The
// draft goes on, with that version as its base.
func (d *Draft) Commit(ctx context.Context, when Occasion) (*azure.Blob, error) {
	if err := d.gate.enter(ctx); err != nil {
		return nil, err
	}
	defer d.gate.leave()
	defer d.c.transfer()()
	d.mu.Lock()
	err := cmp.Or(d.verifyLocked(), d.usableLocked())
	v, h := d.view, d.head
	d.mu.Unlock()
	if err != nil || !h.Dirty || h.Orphan || when != Now && h.Closed.IsZero() {
		return h.Base, err
	}
	a := attempt{Draft: d, view: v, force: h.Overwrite && h.BaseLen == 0 && when == Now}
	if h.Base != nil {
		a.etag = h.Base.ETag
	}
	for range maxAttempts {
		var b *azure.Blob
		if b, err = a.run(ctx); err == nil {
			return b, nil
		}
		d.c.noteStall(err)
		if again, recoverErr := a.recover(ctx, err, when); recoverErr != nil {
			return nil, recoverErr
		} else if !again {
			break
		}
	}
	return nil, err
}

// attempt is one try at a commit.
type attempt struct {
	*Draft
	view       *View
	etag       string
	force      bool
	standalone bool // the base is gone, so only its cached bytes can be used
}

// recover prepares the next attempt, if the failure of the last allows one.
func (a *attempt) recover(ctx context.Context, failure error, when Occasion) (again bool, err error) {
	lost := errors.Is(failure, azure.ErrBlocksLost)
	if !lost && !errors.Is(failure, azure.ErrChanged) {
		return false, nil
	}
	now, ours, err := a.adopt(ctx)
	if err != nil {
		return false, err
	}
	etag := ""
	if now != nil {
		etag = now.ETag
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	h := &a.head
	switch {
	case ours:
		a.etag = etag
		return true, nil
	case etag != a.etag && !a.force:
		// Last-Modified has whole seconds.
		newer := now != nil && now.Modified.After(h.Closed)
		older := now == nil || now.Modified.Add(time.Second).Before(h.Closed)
		if !h.Overwrite || when == AfterClose && newer || when == Late && !older {
			return false, a.conflictLocked()
		}
		a.etag, a.standalone, a.blocks = etag, true, blockList{known: true}
		if !lost {
			return true, nil
		}
	case !lost:
		return false, nil
	}
	if h.Dropped {
		return false, fmt.Errorf("the service discarded blocks of %q that no longer fitted the cache: %w", h.Name, azure.ErrBlocksLost)
	}
	a.blocks = blockList{known: a.standalone}
	return true, a.saveLocked(a.unstageLocked()...)
}

func (d *Draft) conflictLocked() error {
	if d.head.Exclusive {
		return fmt.Errorf("%w: %q", ErrExists, d.head.Name)
	}
	return fmt.Errorf("%q was changed by someone else: %w", d.head.Name, azure.ErrChanged)
}

func (a *attempt) run(ctx context.Context) (*azure.Blob, error) {
	a.mu.Lock()
	h := a.head
	whole := !h.Dropped && a.staging.running == 0 && (h.Size <= wholeFile || h.BaseLen == 0 && h.Size < h.Unit && a.denseLocked())
	a.mu.Unlock()
	var blocks []azure.Block
	if !whole {
		var err error
		if blocks, err = a.upload(ctx); err != nil {
			return nil, err
		}
	}
	a.mu.Lock()
	a.head.Tried = true
	err := a.saveLocked()
	h = a.head
	a.mu.Unlock()
	if err != nil {
		a.view.report(err) // the bytes matter more than the journal
	}
	attr := h.Props.Meta.Attr()
	attr.Mtime = h.Time
	props := azure.Props{Headers: h.Props.Headers, Meta: h.Props.Meta.WithAttr(attr)}
	cond := azure.Condition{ETag: a.etag, Force: a.force, Token: a.id + strings.ToLower(rand.Text()[:8])}
	var b *azure.Blob
	if whole {
		b, err = a.view.client.Put(ctx, h.Name, body{ctx, a.Draft, 0}, h.Size, props, cond)
	} else {
		b, err = a.view.client.Commit(ctx, h.Name, blocks, props, cond)
	}
	if err == nil {
		a.committed(b, blocks, b.Token() == cond.Token)
	}
	return b, err
}

// denseLocked says whether a file of one chunk is mostly written bytes.
func (d *Draft) denseLocked() bool {
	k := d.chunks[0]
	return k != nil && k.cost >= d.head.Size/2
}

// committed makes b the base. If it is not ours, someone replaced our commit
// before we learnt of it; the draft then keeps its bytes, for a later one.
func (a *attempt) committed(b *azure.Blob, blocks []azure.Block, ours bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := &a.head
	if !ours {
		h.Base, h.Overtaken, h.Dirty, h.Tried, h.Acked, h.Closed = b, true, false, false, 0, time.Time{}
		_ = a.saveLocked(a.unstageLocked()...) // a new worker that misses this finds the conflict
		return
	}
	var changed []*chunk
	dirty := a.dirtyLocked()
	for _, k := range a.sortedLocked() {
		if len(k.Dirty) == 0 {
			continue
		}
		k.Dirty, k.Block = nil, ""
		if changed = append(changed, k); len(k.Local) == 0 {
			delete(a.chunks, k.Start)
		}
	}
	if h.BaseLen > 0 {
		a.view.carry(h.Base, b, h.BaseLen, dirty)
	}
	for i := range blocks {
		blocks[i].Committed = true
	}
	a.staging.abandon()
	a.reader, a.blocks, a.staging.ids = nil, blockList{true, blocks}, nil
	h.Base, h.BaseLen, h.Exclusive, h.Overtaken, h.Overwrite = b, h.Size, false, false, h.Truncated
	h.Dirty, h.Blank, h.Tried, h.Dropped, h.Acked, h.Closed = false, false, false, false, 0, time.Time{}
	_ = a.saveLocked(changed...) // a new worker that misses this knows the blob by its token
}
