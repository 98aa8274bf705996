package tree

import (
	"context"
	"errors"
	"time"

	"blobfused/azure"
	"blobfused/internal/fate"
)

// justWritten is how long the reply to our own write, which is known by having no
// creation time, is taken to say all about a blob.
const justWritten = 5 * time.Second

// FileMove is the rename of one blob.
type FileMove struct {
	From *azure.Blob
	Ino  uint64
	To   string
	Old  *azure.Blob // what To is known to hold, or nil
	// Replace lets the rename replace whatever To holds.
	Replace bool
	// Replayed says that an earlier worker may have done all or part of it.
	Replayed bool
}

// MoveFile runs a FileMove, and returns the blob under its new name. It stores the
// new name at most once: where nothing proves whether it has, the error is a
// Conflict whose Fate is Unknown, and on a flat account the old name stays.
//
// overtaken says that the rename is done, and that someone has written the new name
// since. b then describes the renamed file, with an ETag that is not current.
func (t *Tree) MoveFile(ctx context.Context, m FileMove) (b *azure.Blob, overtaken bool, err error) {
	hierarchical := t.client.Hierarchical(ctx)
	if m.Replayed {
		b, err = t.earlierMove(ctx, m, hierarchical)
	}
	if b == nil && err == nil {
		b, err = t.storeNewName(ctx, m, hierarchical)
	}
	if conflict, ok := errors.AsType[*azure.Conflict](err); ok && conflict.Fate == fate.Superseded {
		renamed := *m.From
		renamed.Name, renamed.Meta = m.To, renamed.Meta.WithInode(m.To, m.Ino)
		b, overtaken, err = &renamed, true, nil
	}
	if err != nil || hierarchical {
		return b, overtaken, err
	}
	err = t.client.Delete(ctx, m.From.Name, azure.Condition{ETag: m.From.ETag})
	if err == nil || errors.Is(err, azure.ErrChanged) { // a new file has the old name already
		return b, overtaken, nil
	}
	if m.Old == nil && !overtaken && Refused(err) {
		// If someone has written the copy meanwhile, it stays.
		if undo := t.client.Delete(ctx, m.To, azure.Condition{ETag: b.ETag}); !errors.Is(undo, azure.ErrChanged) {
			err = errors.Join(err, undo)
		}
	}
	return nil, false, err
}

// earlierMove returns what an earlier worker stored under the new name. It returns
// neither a blob nor an error if that is still to do.
func (t *Tree) earlierMove(ctx context.Context, m FileMove, hierarchical bool) (now *azure.Blob, err error) {
	var f fate.Fate
	if hierarchical {
		f, now, err = t.client.RenameFate(ctx, m.From, m.To)
	} else {
		f, now, err = t.client.CopyFate(ctx, m.From, m.To, m.Old)
	}
	switch {
	case err != nil, f == fate.Pending:
		return nil, err
	case f == fate.Current:
		return now, nil
	}
	return nil, azure.NewConflict(f, now, changedBySomeone(m.To))
}

// storeNewName renames the blob on a hierarchical account, and copies it on a flat one.
func (t *Tree) storeNewName(ctx context.Context, m FileMove, hierarchical bool) (*azure.Blob, error) {
	src, err := t.movable(ctx, m, hierarchical)
	if err != nil {
		return nil, err
	}
	if hierarchical {
		if err := t.client.Rename(ctx, src.Name, m.To, m.Replace); err != nil {
			return nil, err
		}
		b, err := t.client.Stat(ctx, m.To)
		if errors.Is(err, azure.ErrNotFound) || err == nil && (b.Size != src.Size || b.Token() != src.Token()) {
			return nil, azure.NewConflict(fate.Superseded, b, changedBySomeone(m.To))
		}
		return b, err
	}
	// An earlier worker's request may land late, so a replay judges a conflict and does not overrule it.
	cond := azure.Condition{Replaces: m.Old, Force: m.Replace && !m.Replayed}
	if m.Old != nil {
		cond.ETag = m.Old.ETag
	}
	b, err := t.copyTo(ctx, src, m.Ino, m.To, cond)
	if m.Replayed && errors.Is(err, azure.ErrChanged) {
		if b, judged := t.earlierMove(ctx, m, false); b != nil || judged != nil {
			return b, judged
		}
	}
	return b, err
}

// movable returns the source as it is now, or why it cannot be renamed. A destination
// that has been replaced cannot be put back, so this is asked first. The source's tier,
// tags and holds can also have changed under the same ETag, unless it has only just been written.
func (t *Tree) movable(ctx context.Context, m FileMove, hierarchical bool) (*azure.Blob, error) {
	src := m.From
	young := t.client.Now().Sub(src.Modified) < justWritten && src.Created.IsZero()
	if young && m.Old == nil && !m.Replayed && !hierarchical && refuseToMove(src) == nil {
		return src, nil
	}
	now, err := t.client.Stat(ctx, src.Name)
	switch {
	case errors.Is(err, azure.ErrNotFound), err == nil && now.ETag != src.ETag:
		return nil, changedBySomeone(src.Name)
	case err != nil || hierarchical:
		return src, err
	}
	return now, refuseToMove(now)
}
