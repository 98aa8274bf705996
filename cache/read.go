package cache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"blobfused/azure"
	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/guess"
	"blobfused/cache/internal/span"
	"blobfused/cache/internal/store"
)

const (
	// kernelRetry is how soon the kernel repeats a read-ahead that failed. That
	// repeat fails at once, or a reader would wait for the deadline twice.
	kernelRetry = 100 * time.Millisecond
	// sharedWait is how long a reader waits for one block of another
	// mount's download. That mount may be stalled, or capped.
	sharedWait = 3 * time.Second
	// maxReadTries is far above the tries that a read needs when its blocks are
	// evicted or found damaged under it.
	maxReadTries = 16
)

// errAgain means that a block has to be asked for again.
var errAgain = errors.New("the cache lost the bytes while they were being read")

// Reader reads one version of a blob through the cache.
type Reader struct {
	view *View
	blob *azure.Blob
	file store.File
	byID bool // it asks for the version by its ID

	proving        gate                   // lets one caller at a time ask for the proof
	allowed        atomic.Pointer[string] // the identity that has been shown to be allowed to read the blob
	unshared       atomic.Bool            // another mount's download failed or stalled, so this reader makes its own
	downloadFailed atomic.Bool            // nothing is read ahead until a download succeeds again
	timedOut       atomic.Pointer[timeout]
	opens          atomic.Int32

	mu       sync.Mutex
	pattern  guess.Pattern
	begun    bool // the view's walk knows that the file is being read from its start
	filling  bool // all of the blob is being fetched
	lastRead time.Time
}

type timeout struct {
	err error
	off int64
	at  time.Time
}

func fileOf(b *azure.Blob) store.File { return store.NewFile(b.Name, b.ETag, b.Size) }

// Reader returns a reader of b. It follows the pattern of its reads, so use one
// for the life of a file.
func (v *View) Reader(b *azure.Blob) *Reader {
	return &Reader{view: v, blob: b, file: fileOf(b), proving: newGate(), pattern: guess.Pattern{Size: b.Size}}
}

// VersionReader is Reader for a version that has been replaced, on an account
// that keeps it under b.VersionID.
func (v *View) VersionReader(b *azure.Blob) *Reader {
	r := v.Reader(b)
	r.byID = true
	return r
}

// inMemory names the blob in the worker's table of blocks.
func (r *Reader) inMemory() blocks.File {
	if r.unshared.Load() {
		return blocks.File{Owner: r.view, File: r.file}
	}
	return blocks.File{Owner: r.view.c, File: r.file}
}

// blocksOf returns the blocks that hold any of s.
func blocksOf(s span.Span) blocks.Range {
	return blocks.Range{First: uint32(s.Start / store.BlockSize), End: uint32((s.End + store.BlockSize - 1) / store.BlockSize)}
}

// ReadAt fills p from off on, up to the end of the blob. If the blob was
// replaced and the bytes are not cached, it fails with azure.ErrChanged.
func (r *Reader) ReadAt(ctx context.Context, p []byte, off int64) (n int, err error) {
	// A large read goes in parts, so that it holds few blocks at a time.
	for part := range slices.Chunk(p, 8*store.BlockSize) {
		loan, err := r.Borrow(ctx, off+int64(n), len(part))
		if err != nil {
			return 0, err
		}
		n += loan.CopyTo(part)
		loan.Return()
	}
	return n, nil
}

// Borrow is ReadAt without the copy. The bytes stay in memory until they are
// returned, so ask for a few MiB at most.
func (r *Reader) Borrow(ctx context.Context, off int64, n int) (Loan, error) {
	s := span.Span{Start: off, End: min(off+int64(n), r.blob.Size)}
	if s.End <= s.Start {
		return Loan{}, nil
	}
	if last := r.timedOut.Swap(nil); last != nil && last.off == off && time.Since(last.at) < kernelRetry {
		return Loan{}, last.err
	}
	loan, err := r.borrow(ctx, s)
	if errors.Is(err, azure.ErrUnavailable) {
		r.timedOut.Store(&timeout{err, off, time.Now()})
	}
	return loan, err
}

// borrow with an empty span only waits for the block at its start, and the
// pattern does not count that as a read.
func (r *Reader) borrow(ctx context.Context, s span.Span) (Loan, error) {
	c := r.view.c
	if err := c.store.Settle(ctx, r.file); err != nil {
		return Loan{}, err
	}
	want := span.Span{Start: s.Start, End: max(s.End, s.Start+1)}
	around, streaming := r.around(want)
	counter, err := &c.hits, errAgain
	for try := 0; try < maxReadTries && errors.Is(err, errAgain); try++ {
		from := &filler{reader: r, streaming: streaming}
		held, claimed := c.disk.blocks.Acquire(r.inMemory(), blocksOf(want), blocksOf(around), from)
		from.fill(claimed)
		outcome := outcomeOf(held, from)
		if outcome != guess.Hit {
			counter = &c.misses
		}
		if try == 0 && s.Len() > 0 {
			r.readAhead(want, outcome)
		}
		if err = r.await(ctx, held); err == nil {
			err = r.authorize(ctx, held)
		}
		loan := Loan{table: c.disk.blocks, held: held}
		if err == nil {
			counter.Add(s.Len())
			loan.Parts = partsOf(held, s)
			if s.Start > 0 && s.End == r.blob.Size {
				r.noteTail(loan.Parts)
			}
			return loan, nil
		}
		loan.Return()
	}
	return Loan{}, err
}

// partsOf returns the bytes of each block that lie in s.
func partsOf(held []*blocks.Block, s span.Span) [][]byte {
	parts := make([][]byte, len(held))
	for i, b := range held {
		data, _ := b.Result()
		start := int64(b.Index()) * store.BlockSize
		parts[i] = data[max(s.Start-start, 0):min(s.End-start, int64(len(data)))]
	}
	return parts
}

// outcomeOf says whether a read has to wait for a download, and whose.
func outcomeOf(held []*blocks.Block, own *filler) guess.Outcome {
	if own.downloads.Load() {
		return guess.Missed
	}
	for _, b := range held {
		if b.Pending() && b.Source.(*filler).downloads.Load() {
			return guess.Waited
		}
	}
	return guess.Hit
}

// await returns once all of the blocks have their bytes. A failure counts only
// if it was this mount's own.
func (r *Reader) await(ctx context.Context, held []*blocks.Block) error {
	for _, b := range held {
		if b.Pending() {
			b.Source.(*filler).promote()
		}
	}
	return r.awaitInBackground(ctx, held)
}

// awaitInBackground is await for a guess, which stays behind the callers.
func (r *Reader) awaitInBackground(ctx context.Context, held []*blocks.Block) error {
	for _, b := range slices.Backward(held) { // the last arrives last, so this wakes once
		source := b.Source.(*filler).reader
		foreign := source.view != r.view
		if b.Pending() {
			var expired <-chan time.Time
			if foreign {
				expired = time.After(sharedWait)
			}
			select {
			case <-b.Ready():
			case <-expired:
				r.unshared.Store(true)
				return errAgain
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		if _, err := b.Result(); err != nil && foreign && !errors.Is(err, errAgain) {
			r.unshared.Store(true)
			return errAgain
		} else if err != nil && source.byID != r.byID {
			return errAgain // a version that is no longer current is still there by its ID
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Holding says how many of the blob's bytes are on disk, and whether it is pinned.
func (r *Reader) Holding() (cached int64, pinned bool) {
	e := r.view.c.store.Find(r.file)
	return e.Cached, e.Pinned
}

// complete says whether every block is on disk, in memory or on its way.
func (r *Reader) complete() bool {
	c := r.view.c
	cached, _ := r.Holding()
	if missing := r.blob.Size - cached; missing == 0 || missing > c.disk.memory {
		return missing == 0
	}
	// A block leaves memory only once the disk has it, so memory is asked first.
	const step = 256
	for first, end := uint32(0), r.file.Blocks(); first < end; first += step {
		sources := c.disk.blocks.Sources(r.inMemory(), blocks.Range{First: first, End: min(first+step, end)})
		for i, l := range c.store.Locate(r.file, first, len(sources)) {
			if sources[i] == nil && !l.Found() {
				return false
			}
		}
	}
	return true
}

// Cached says whether reading the whole blob would need no new request.
func (r *Reader) Cached() bool {
	return r.blob.Size == 0 || r.complete() && r.mayRead(r.firstFiller())
}

// firstFiller returns the filler of the blob's first block, if that is in memory.
func (r *Reader) firstFiller() *filler {
	from, _ := r.view.c.disk.blocks.Sources(r.inMemory(), blocks.Range{End: 1})[0].(*filler)
	return from
}

// Confirm fails with azure.ErrChanged if reading the blob would. For a blob of
// which nothing is cached, it costs only the request that the first read needs.
func (r *Reader) Confirm(ctx context.Context) error {
	if r.blob.Size == 0 {
		return nil
	}
	if err := r.view.c.store.Settle(ctx, r.file); err != nil {
		return err
	}
	from := r.firstFiller()
	justAsked := from != nil && from.recent()
	absent := from == nil && !r.view.c.store.Locate(r.file, 0, 1)[0].Found()
	if absent || justAsked || r.complete() {
		loan, err := r.borrow(ctx, span.Span{})
		loan.Return()
		return err
	}
	same, err := r.stat(ctx)
	if err == nil && !same {
		err = fmt.Errorf("%q was replaced: %w", r.blob.Name, azure.ErrChanged)
	}
	return err
}
