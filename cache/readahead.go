package cache

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"blobfused/cache/internal/span"
)

const (
	maxStreams = 8
	// reorder is how far the kernel's own read-ahead strays from a reader's order.
	reorder = 2 << 20
	// maxWindow keeps every read-ahead slot busy with a request of maxPiece.
	maxPiece  = 8 << 20
	maxWindow = maxReadAheads * maxPiece
)

// stream is one sequential reader of a blob.
type stream struct {
	start, next int64
	read        int64 // bytes that it has read, which a strided reader has few of
}

// window is what to read ahead, in requests of piece bytes.
type window struct {
	span.Span
	piece int64
}

// follow notes a read. The window grows with what its stream has consumed: fast
// from the start of a file, where most readers go on to the end, and slowly
// elsewhere, where most want one record.
func (r *Reader) follow(off, end int64) window {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.streams, func(s stream) bool {
		near := min(s.read, reorder)
		return off >= s.next-near && off <= s.next+near
	})
	s := stream{start: off, next: off}
	if i >= 0 {
		s = r.streams[i]
		r.streams = slices.Delete(r.streams, i, i+1)
	}
	s.next, s.read = max(s.next, end), s.read+end-off
	r.streams = slices.Insert(r.streams[:min(len(r.streams), maxStreams-1)], 0, s)

	consumed := min(s.read, s.next-s.start)
	var size int64
	switch {
	case i < 0:
	case s.start == 0 && consumed >= minFetch:
		size = 32 * consumed
	case consumed >= 4<<20:
		size = 16 * consumed
	case consumed >= 4*minFetch:
		size = consumed
	}
	running := 0
	for _, o := range r.streams {
		if o.read >= 4<<20 {
			running++
		}
	}
	size = min(size, min(maxWindow, r.view.Capacity()/4)/int64(max(running, 1)))
	piece := min(max(size/3, 4*minFetch), maxPiece, size)
	return window{span.Span{Start: end, End: min(s.next+size, r.blob.Size)}, piece}
}

// readAhead starts downloads for the gaps in w, as far as there are free slots.
func (r *Reader) readAhead(w window) {
	c := r.view.c
	for off := w.Start; off < w.End && !r.troubled.Load(); {
		s := r.nextGap(off, w.End, w.piece)
		// A short request at the window's edge waits until it can be a whole one.
		if s.Len() <= 0 || s.End > w.End || !c.readAheads.TryAcquire(1) {
			return
		}
		if _, room := r.fetch(s, func() { c.readAheads.Release(1) }); !room {
			return
		}
		off = s.End
	}
}

// nextGap returns up to size missing bytes, the first from off on. If none start
// before limit, the span is empty.
func (r *Reader) nextGap(off, limit, size int64) span.Span {
	c := r.view.c
	c.mu.Lock()
	defer c.mu.Unlock()
	for v := c.versions[r.key]; off < limit; {
		e, gapEnd := v.at(off, min(off+size, r.blob.Size))
		if e == nil {
			return span.Span{Start: off, End: gapEnd}
		}
		off = e.End
	}
	return span.Span{}
}

// Prefetch starts fetching a small blob that is likely to be read soon. It
// returns false if the container has no slot or room for that now.
func (r *Reader) Prefetch() bool {
	c := r.view.c
	n, allowed := r.holding()
	if r.blob.Size == 0 || r.blob.Archived || allowed || r.blob.Size > min(wholeFile, c.limit.Load()/4/maxPrefetches) {
		return true
	}
	if !c.prefetches.TryAcquire(1) {
		return false
	}
	release := func() { c.prefetches.Release(1) }
	if n == 0 {
		_, room := r.fetch(span.Span{End: r.blob.Size}, release)
		return room
	}
	r.view.spawn(func() {
		defer release()
		_ = r.prove(r.view.ctx) // a real read asks again, and reports it
	})
	return true
}

// Warm brings the whole blob into the cache, and tells progress of each part.
func (r *Reader) Warm(ctx context.Context, progress func(bytes int64)) error {
	c := r.view.c
	piece := min(maxPiece, max(c.limit.Load()/4/maxReadAheads, minFetch))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxReadAheads)
	for off := int64(0); off < r.blob.Size && ctx.Err() == nil; off += piece {
		s := span.Span{Start: off, End: min(off+piece, r.blob.Size)}
		group.Go(func() error {
			// Small blobs are bound by round trips, so they take a smaller share.
			share := 1 + 2*s.Len()/piece
			if err := c.prefetches.Acquire(ctx, share); err != nil {
				return err
			}
			defer c.prefetches.Release(share)
			err := r.warm(ctx, s)
			if err == nil {
				progress(s.Len())
			}
			return err
		})
	}
	return group.Wait()
}

func (r *Reader) warm(ctx context.Context, s span.Span) error {
	for off := s.Start; ; {
		gap := r.nextGap(off, s.End, s.Len())
		if gap.Len() == 0 {
			break
		}
		gap.End = min(gap.End, s.End)
		dl, room := r.fetch(gap, func() {})
		if !room {
			return ErrNoSpace
		}
		if dl != nil {
			if err := r.await(ctx, dl, gap.End); err != nil {
				return err
			}
			off = gap.End
		}
	}
	// This waits for a download that someone else began, and proves our access.
	var last [1]byte
	return r.fill(ctx, last[:], s.End-1, window{})
}
