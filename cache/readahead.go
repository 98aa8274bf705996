package cache

import (
	"context"
	"errors"
	"slices"
	"time"

	"blobfused/azure"
	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/guess"
	"blobfused/cache/internal/sched"
	"blobfused/cache/internal/span"
)

const (
	// fetchAllIdle is how long the fetching of a whole blob goes on after its last read.
	fetchAllIdle = 2 * time.Second
	// prefetchSize is what Prefetch takes for a small blob.
	prefetchSize = 1 << 20
)

var errUnread = errors.New("nobody reads the blob any more")

// around returns what to fetch with a read that misses.
func (r *Reader) around(want span.Span) (s span.Span, streaming bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if v := r.view; want.Start == 0 && !r.begun {
		v.walking.Lock()
		r.begun, r.pattern.Expected = true, v.walk.Began(r.blob.Size)
		v.walking.Unlock()
	}
	return r.pattern.Around(want.Start, want.End)
}

// readAhead notes a read, and starts to fetch what is likely to follow it.
func (r *Reader) readAhead(read span.Span, outcome guess.Outcome) {
	v, table := r.view, r.view.c.disk.blocks
	claimed := false
	r.mu.Lock()
	r.pattern.Link = v.link()
	plan := r.pattern.Read(read.Start, read.End, outcome, func() int64 {
		claimed = true
		return v.allowance(r, blocks.Position{File: r.inMemory(), Offset: read.End})
	})
	r.lastRead = time.Now()
	r.begun = r.begun && !plan.Finished
	fill := plan.All && !r.filling
	r.filling = r.filling || fill
	r.mu.Unlock()

	if claimed && !plan.Guessing {
		table.Leave(v, r)
	}
	if plan.Finished {
		v.walking.Lock()
		v.walk.Finished(r.blob.Size)
		v.walking.Unlock()
	}
	if plan.Passed.Len() > 0 {
		table.Pass(r.inMemory(), blocksOf(plan.Passed))
	}
	for _, s := range plan.Ahead {
		r.guess(s, true)
	}
	if read.Start == 0 && outcome == guess.Missed && len(plan.Ahead) > 0 {
		table.Prepare(r.blob.Size)
	}
	if fill {
		v.spawn(r.fetchAll)
	}
}

// noteTail tells the pattern of a read that ended at the end of the blob.
func (r *Reader) noteTail(parts [][]byte) {
	if slices.ContainsFunc(parts, guess.EndsArchive) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.pattern.Archive = true
	}
}

// allowance is how many bytes a claimant may have ahead of its reader. Under a
// cap it is what arrives in a second, since callers wait for what guesses have spent.
func (v *View) allowance(claimant any, at blocks.Position) int64 {
	bytes := v.c.disk.blocks.Allowance(v, claimant, at)
	if rate := v.cap.Load(); rate > 0 {
		return min(bytes, rate)
	}
	return bytes
}

func (v *View) link() (l guess.Link) {
	l.Rate, l.Saturated = v.c.speed.Get()
	l.Cap = v.cap.Load()
	return l
}

// guess starts to fetch s. soon keeps it in memory until it is read.
func (r *Reader) guess(s span.Span, soon bool) {
	if !r.downloadFailed.Load() {
		from := &filler{reader: r, guess: true, streaming: true}
		from.fill(r.view.c.disk.blocks.Guess(r.inMemory(), blocksOf(s), soon, from))
	}
}

// fetchAll brings the whole blob to the disk if it fits, for as long as it is being read.
func (r *Reader) fetchAll() {
	if r.blob.Size > r.view.c.cleanCapacity()*3/4 {
		return // filling stays set, so this is not asked again
	}
	l := r.view.newLoader(r.view.ctx, nil)
	l.proceed = func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if time.Since(r.lastRead) > fetchAllIdle {
			return errUnread
		}
		return nil
	}
	l.load(r, func(int64, bool) {})
	// After any other failure the reads fetch what they need, and report it.
	if err := l.wait(); err == nil || errors.Is(err, errUnread) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.filling = false
		r.pattern.ResetMisses()
	}
}

// Opened counts an open of the blob as a use of its cached bytes. The kernel may
// serve all of a second reader from its own pages, so no read would tell of it.
func (r *Reader) Opened() {
	if r.opens.Add(1) > 1 {
		r.view.c.store.Touch(r.file)
	}
}

// Prefetch starts fetching a small blob that is likely to be read soon. It
// returns false if the mount has enough downloads queued.
//
// Deprecated: PrefetchAfter decides which blobs to fetch, at any size.
func (r *Reader) Prefetch() bool {
	if r.blob.Size > prefetchSize {
		return true
	}
	busy := r.view.backlogged()
	if !busy {
		r.prefetch(r.blob.Size, true)
	}
	return !busy
}

// backlogged says whether the mount has several times as many downloads queued as can run.
func (v *View) backlogged() bool { return v.downloads.Load() > v.c.disk.memory/(256<<10) }

// prefetch starts to fetch the blob's first bytes or, if they are cached, to prove that they may be read.
func (r *Reader) prefetch(bytes int64, soon bool) {
	v := r.view
	if bytes == 0 || r.blob.Archived {
		return
	}
	if cached, _ := r.Holding(); cached < r.blob.Size {
		piece := v.link().Piece(max(bytes, 64<<20))
		for off := int64(0); off < bytes; off += piece {
			r.guess(span.Span{Start: off, End: min(off+piece, bytes)}, soon)
		}
	} else if !r.mayRead(nil) {
		v.downloads.Add(1)
		v.spawn(func() {
			defer v.downloads.Add(-1)
			// A real read asks again, and reports the failure.
			_ = v.schedule(v.ctx, sched.Request{Guess: true}, func(ctx context.Context) error { return r.authorize(ctx, nil) })
		})
	}
}

// quietAfter is how many files in a row may be read with no request before the mount stops guessing.
const quietAfter = 256

// CountFile is told that a file is being read from its start, and says whether to call
// PrefetchAfter. While files come from the cache, their neighbours most likely will too,
// and making sure would cost a look at the index for each.
func (v *View) CountFile() (prefetch bool) { return v.quietFiles.Add(1) <= quietAfter }

// Page is a page of a folder's listing.
type Page = guess.Page

// PrefetchAfter is told that a file is being read from its start. Once that
// looks like a walk through its folder or through a data set, it fetches the
// files that come next.
//
// The file is entry i of page, which is empty if the folder has no listing.
// entry returns nil for what is no file.
func (v *View) PrefetchAfter(page Page, i int, entry func(int) *azure.Blob) {
	if v.backlogged() {
		return
	}
	limits := guess.Limits{Allowance: func() int64 { return v.allowance(&v.walk, blocks.Position{}) }, Capacity: v.c.cleanCapacity}
	v.walking.Lock()
	next := v.walk.Read(time.Now(), page, i, limits)
	v.walking.Unlock()
	for _, file := range next {
		if b := entry(file.Index); b != nil {
			v.Reader(b).prefetch(min(file.Bytes, b.Size), file.Soon)
		}
	}
}
