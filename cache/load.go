package cache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/span"
	"blobfused/cache/internal/store"
)

// minPiece is what a small blob is charged while it is loaded, which bounds how many are at once.
const minPiece = 128 << 10

// loader brings whole blobs to the disk. Unlike read-ahead it never skips the
// disk: a piece counts against its allowance until the store has it.
type loader struct {
	view    *View
	hold    *store.Hold  // set by warm and pin
	proceed func() error // if set, it is asked before each piece

	ctx    context.Context // ends with the first failure
	fail   context.CancelCauseFunc
	pieces sync.WaitGroup
	bytes  atomic.Int64  // of the pieces under way
	freed  chan struct{} // has a token after a piece has ended
}

func (v *View) newLoader(ctx context.Context, hold *store.Hold) *loader {
	l := &loader{view: v, hold: hold, freed: make(chan struct{}, 1)}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	return l
}

// load starts the pieces of one blob, waiting for room between them. progress
// is told of the bytes of each, and whether it was the last, from any goroutine.
func (l *loader) load(r *Reader, progress func(bytes int64, last bool)) {
	size := r.blob.Size
	if cached, _ := r.Holding(); size == 0 || cached == size && r.mayRead(nil) {
		progress(size, true)
		return
	}
	var done atomic.Int64
	for off := int64(0); off < size; {
		piece := l.view.link().Piece(l.allowance())
		s := span.Span{Start: off, End: min((off/piece+1)*piece, size)}
		cost := max(s.Len(), minPiece)
		if !l.reserve(cost) {
			return
		}
		l.pieces.Go(func() {
			defer l.release(cost)
			if err := l.loadPiece(r, blocksOf(s)); err != nil {
				l.fail(fmt.Errorf("%q: %w", r.blob.Name, err))
			} else {
				progress(s.Len(), done.Add(s.Len()) == size)
			}
		})
		off = s.End
	}
}

func (l *loader) allowance() int64 { return l.view.allowance(l, blocks.Position{}) }

func (l *loader) reserve(cost int64) bool {
	for l.ctx.Err() == nil {
		if l.proceed != nil {
			if err := l.proceed(); err != nil {
				l.fail(err)
				break
			}
		}
		if busy := l.bytes.Load(); busy == 0 || busy+cost <= l.allowance() {
			l.bytes.Add(cost)
			return true
		}
		select {
		case <-l.freed:
		case <-l.ctx.Done():
		}
	}
	return false
}

func (l *loader) release(cost int64) {
	l.bytes.Add(-cost)
	select {
	case l.freed <- struct{}{}:
	default:
	}
}

// wait ends the loader, and returns its first failure.
func (l *loader) wait() error {
	l.pieces.Wait()
	l.view.c.disk.blocks.Leave(l.view, l)
	err := context.Cause(l.ctx)
	l.fail(nil)
	return err
}

func (l *loader) loadPiece(r *Reader, piece blocks.Range) error {
	c := l.view.c
	if err := c.store.Settle(l.ctx, r.file); err != nil {
		return err
	}
	err := errAgain
	for try := 0; try < maxReadTries && errors.Is(err, errAgain); try++ {
		if err = context.Cause(l.ctx); err != nil {
			break
		}
		// The blocks that the disk has at either end are left alone.
		locations := c.store.Locate(r.file, piece.First, int(piece.End-piece.First))
		for ; len(locations) > 0 && locations[0].Found(); locations = locations[1:] {
			piece.First++
		}
		for ; len(locations) > 0 && locations[len(locations)-1].Found(); locations = locations[:len(locations)-1] {
			piece.End--
		}
		if len(locations) == 0 {
			return r.authorize(l.ctx, nil)
		}
		err = l.fetch(r, piece)
	}
	return err
}

// fetch gets blocks as a reader would, sharing any download that is under way, and stores them.
func (l *loader) fetch(r *Reader, piece blocks.Range) error {
	table := l.view.c.disk.blocks
	from := &filler{reader: r, guess: true, streaming: true, loading: true, warming: l.hold != nil}
	held, claimed := table.Acquire(r.inMemory(), piece, piece, from)
	defer func() {
		for _, b := range held {
			var spent int64
			// What warm and pin have claimed has no reader, so it need not stay in memory.
			if from.warming && slices.Contains(claimed, b) {
				spent = store.BlockSize
			}
			table.Release(b, spent)
		}
	}()
	from.fill(claimed)
	if err := r.awaitInBackground(l.ctx, held); err != nil {
		return err
	}
	if err := r.authorize(l.ctx, held); err != nil {
		return err
	}
	var proof string
	if c, allowed := l.view.credential(), r.allowed.Load(); allowed != nil && *allowed == c.identity {
		proof = c.fileProof()
	}
	results := make(chan error, len(held))
	for _, b := range held {
		data, _ := b.Result()
		table.Retain(b)
		l.view.c.store.Put(store.Block{File: r.file, Index: b.Index(), Data: data, Credential: proof, Hold: l.hold, Done: func(err error) {
			table.ReleaseStored(b, err == nil)
			results <- err
		}})
	}
	for range held {
		select {
		case err := <-results:
			if err != nil {
				return err
			}
		case <-l.ctx.Done():
			return context.Cause(l.ctx)
		}
	}
	return nil
}
