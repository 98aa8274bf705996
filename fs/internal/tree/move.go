package tree

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"blobfused/azure"
	"blobfused/internal/fate"
)

// maxCopies is how many blobs of a directory are copied at once.
const maxCopies = 32

// ErrSplit is joined to the error of a directory rename that has left something
// under the new name.
var ErrSplit = errors.New("the directory is partly renamed")

// copyTo copies a blob on the server, with the mtime and st_ino that it has now. If the
// copy landed and has been written over, the error is a Conflict whose Fate is Superseded.
func (t *Tree) copyTo(ctx context.Context, src *azure.Blob, ino uint64, dst string, cond azure.Condition) (*azure.Blob, error) {
	attr := src.Meta.Attr()
	attr.Mtime = cmp.Or(attr.Mtime, src.Modified)
	b, err := t.client.Copy(ctx, src, dst, src.Meta.WithAttr(attr).WithInode(dst, ino), cond)
	switch {
	case errors.Is(err, azure.ErrNotFound):
		return nil, changedBySomeone(src.Name)
	case err == nil && !b.Follows(src):
		return nil, azure.NewConflict(fate.Superseded, b, changedBySomeone(dst))
	}
	return b, err
}

func changedBySomeone(name string) error {
	return fmt.Errorf("%q changed during the rename: %w", name, azure.ErrChanged)
}

func refuseToMove(b *azure.Blob) error {
	switch {
	case b.Held:
		return fmt.Errorf("%q is under a legal hold or a retention policy, so it cannot be renamed: %w", b.Name, azure.ErrImmutable)
	case b.Locked:
		return fmt.Errorf("%q is leased, so it cannot be renamed: %w", b.Name, azure.ErrLeased)
	case b.Archived:
		return fmt.Errorf("%q cannot be renamed: %w", b.Name, azure.ErrArchived)
	}
	return nil
}

// Refused says whether a request surely had no effect, and would have none later.
func Refused(err error) bool {
	return !errors.Is(err, azure.ErrUnavailable) && !errors.Is(err, azure.ErrFenced) && !errors.Is(err, context.Canceled)
}

// DirMove is the rename of a directory, blob by blob. It can be run again until
// it succeeds, since a copy that has landed is known by its token.
type DirMove struct {
	From, To string
	// Before, if set, leaves behind blobs that were written after it: the old name
	// may have been put to a new use since the rename began.
	Before time.Time
	// Moved is told of each blob once it is under the new name only. to is nil if
	// someone has already written over it there.
	Moved func(from, to *azure.Blob)
}

// MoveDir runs a DirMove, a page at a time: all copies, then all deletes.
func (t *Tree) MoveDir(ctx context.Context, m DirMove) error {
	var marker *azure.Blob
	var stat errgroup.Group
	stat.Go(func() (err error) {
		if marker, err = t.client.Stat(ctx, m.From); errors.Is(err, azure.ErrNotFound) {
			return nil
		}
		return err
	})
	split := false
	for q := (azure.Query{Prefix: m.From + "/", Flat: true, Holds: true}); ; {
		page, err := t.client.List(ctx, q)
		if err = cmp.Or(err, stat.Wait()); err == nil {
			if page.Next == "" && marker != nil && Of(marker, time.Time{}).Dir {
				page.Blobs = append(page.Blobs, marker)
			}
			blobs := slices.DeleteFunc(page.Blobs, func(b *azure.Blob) bool {
				_, segment := Split(b.Name)
				return segment == azure.LockName || !m.Before.IsZero() && b.Modified.After(m.Before)
			})
			err = t.moveBlobs(ctx, m, blobs)
			split = split || err == nil && len(blobs) > 0
		}
		if err != nil && split && !errors.Is(err, ErrSplit) {
			err = fmt.Errorf("%w: %w", ErrSplit, err)
		}
		if q.Marker = page.Next; err != nil || q.Marker == "" {
			return err
		}
	}
}

func (t *Tree) moveBlobs(ctx context.Context, m DirMove, blobs []*azure.Blob) error {
	newName := func(b *azure.Blob) string { return m.To + strings.TrimPrefix(b.Name, m.From) }
	for _, b := range blobs {
		if err := cmp.Or(refuseToMove(b), t.client.CheckName(newName(b))); err != nil {
			return err
		}
	}
	// A copy that is cut off may still land, so a failure lets the others finish.
	copies := make([]*azure.Blob, len(blobs))
	var overtaken atomic.Bool
	var group errgroup.Group
	group.SetLimit(maxCopies)
	failed, fail := context.WithCancel(ctx)
	defer fail()
	for i, b := range blobs {
		group.Go(func() (err error) {
			if failed.Err() != nil {
				return context.Cause(ctx)
			}
			// Only the marker replaces anything: that of an empty directory.
			copies[i], err = t.copyTo(ctx, b, Inode(b.Name, b), newName(b), azure.Condition{Force: b.Name == m.From})
			if _, conflict := errors.AsType[*azure.Conflict](err); conflict {
				// The new name was empty when the rename began, so a trace of the copy is this rename's.
				if f, _, err := t.client.CopyFate(ctx, b, newName(b), nil); err == nil && f.Landed() {
					overtaken.Store(true)
					return nil
				}
			}
			if err != nil {
				fail()
			}
			return err
		})
	}
	err, deleted := group.Wait(), 0
	if err == nil {
		errs := t.client.DeleteAll(ctx, blobs)
		for i, b := range blobs {
			if errs != nil && errs[i] != nil && !errors.Is(errs[i], azure.ErrChanged) {
				err = cmp.Or(err, errs[i])
				continue
			}
			deleted++
			m.Moved(b, copies[i])
		}
	}
	if err == nil {
		return nil
	}
	if deleted == 0 && Refused(err) && m.Before.IsZero() && !overtaken.Load() && t.undoCopies(ctx, blobs, copies, err) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrSplit, err)
}

// undoCopies takes back the copies of a rename that was refused. It leaves them
// at any sign of someone else's hand: another machine may be making the same
// rename, take our copies for its own, and delete their sources.
func (t *Tree) undoCopies(ctx context.Context, sources, copies []*azure.Blob, cause error) bool {
	var made []*azure.Blob
	var check errgroup.Group
	check.SetLimit(maxCopies)
	for i, b := range copies {
		if b == nil {
			continue
		}
		if errors.Is(cause, azure.ErrChanged) {
			return false
		}
		made = append(made, b)
		check.Go(func() error {
			now, err := t.client.Stat(ctx, sources[i].Name)
			if err == nil && now.ETag != sources[i].ETag {
				return azure.ErrChanged
			}
			return err
		})
	}
	return check.Wait() == nil && errors.Join(t.client.DeleteAll(ctx, made)...) == nil
}

// Empty asks storage whether a directory holds nothing. If so, it returns the
// marker "dir/" that some tools write, if there is one.
func (t *Tree) Empty(ctx context.Context, prefix string) (marker *azure.Blob, err error) {
	for q := (azure.Query{Prefix: prefix, Flat: true, Max: 2}); ; {
		page, err := t.client.List(ctx, q)
		if err != nil {
			return nil, err
		}
		for _, b := range page.Blobs {
			if b.Name != prefix {
				return nil, azure.ErrNotEmpty
			}
			marker = b
		}
		if q.Marker = page.Next; q.Marker == "" {
			return marker, nil
		}
	}
}
