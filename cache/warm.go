package cache

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/dustin/go-humanize"

	"blobfused/azure"
	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/store"
)

// Warm brings the whole blob into the cache, and tells progress of each part.
//
// Deprecated: View.Warm does that for any number of blobs.
func (r *Reader) Warm(ctx context.Context, progress func(bytes int64)) error {
	one := func(yield func(*azure.Blob, error) bool) { yield(r.blob, nil) }
	return r.view.Warm(ctx, one, func(_, bytes int64) { progress(bytes) })
}

// Warm brings blobs to the disk. If they cannot all fit, it fails with ErrNoSpace
// before any download. If it succeeds, all of them are on the disk together.
// progress is told of more finished files and bytes, from several goroutines.
func (v *View) Warm(ctx context.Context, blobs iter.Seq2[*azure.Blob, error], progress func(files, bytes int64)) error {
	hold := v.c.store.Hold()
	defer hold.Release()
	return v.warm(ctx, hold, blobs, progress)
}

// Pin is Warm, after which the blobs are never evicted to cache others. They must
// be all those at or below paths, each a blob's name or a folder's without its slash.
// A pin is for a version: one that was pinned there and is no longer among them is unpinned.
func (v *View) Pin(ctx context.Context, paths []string, blobs iter.Seq2[*azure.Blob, error], progress func(files, bytes int64)) error {
	hold := v.c.store.Hold()
	defer hold.Release()
	if err := v.warm(ctx, hold, blobs, progress); err != nil {
		return err
	}
	pinned := make([]store.Path, len(paths))
	for i, path := range paths {
		pinned[i] = store.Path(path)
	}
	return hold.Pin(ctx, pinned...)
}

// Has says whether the container's cache has anything on disk at or below path.
func (v *View) Has(path string) bool { return v.c.store.Has(store.Path(path)) }

// Unpin lets the blobs at or below path be evicted again.
func (v *View) Unpin(ctx context.Context, path string) error {
	return v.c.store.Unpin(ctx, store.Path(path))
}

// Evict removes what the container's cache has at or below path, except what is pinned.
func (v *View) Evict(ctx context.Context, path string) error {
	v.c.disk.blocks.Forget(func(f blocks.File) bool {
		return (f.Owner == v.c || f.Owner == v) && store.Path(path).Has(f.Name)
	})
	return v.c.store.Drop(ctx, store.Path(path))
}

// Flush waits until the disk has the blocks that have been read or written so far.
func (v *View) Flush(ctx context.Context) error { return v.c.store.Flush(ctx) }

func (v *View) warm(ctx context.Context, hold *store.Hold, blobs iter.Seq2[*azure.Blob, error], progress func(files, bytes int64)) error {
	set, err := v.c.newBlobSet()
	if err != nil {
		return err
	}
	defer set.close()
	capacity := v.c.cleanCapacity()
	for b, err := range blobs {
		if err != nil {
			return err
		}
		if hold.Add(fileOf(b)) > capacity {
			return v.tooLarge(capacity)
		}
		if err := set.add(b); err != nil {
			return err
		}
	}

	l := v.newLoader(ctx, hold)
	err = set.each(func(b *azure.Blob) error {
		hold.Keep(fileOf(b))
		l.load(v.Reader(b), func(bytes int64, last bool) {
			if last {
				progress(1, bytes)
			} else {
				progress(0, bytes)
			}
		})
		return context.Cause(l.ctx)
	})
	if failure := l.wait(); errors.Is(failure, store.ErrNoRoom) {
		return fmt.Errorf("%w at %s: %w", ErrNoSpace, v.c.Usage().Root, failure)
	} else if failure != nil {
		return failure
	} else if err != nil {
		return err
	}

	return set.each(func(b *azure.Blob) error {
		if !hold.Keep(fileOf(b)) {
			return fmt.Errorf("%w: %q was evicted again, because the disk is short of room", ErrNoSpace, b.Name)
		}
		return context.Cause(ctx)
	})
}

func (v *View) tooLarge(capacity int64) error {
	room := humanize.IBytes(uint64(max(capacity, 0)))
	if pinned := v.c.store.Pinned(); pinned > 0 {
		room += fmt.Sprintf(", of which %s is pinned", humanize.IBytes(uint64(pinned)))
	}
	return fmt.Errorf("%w: the files are larger than the cache (it can hold %s); name fewer files, free the disk, or unmount the container everywhere on this machine and mount it with a larger --cache-size-mb", ErrNoSpace, room)
}
