package cache

import (
	"math/rand/v2"
	"slices"
	"testing"

	"blobfused/cache/internal/span"
	"blobfused/internal/testrun"
)

func TestNextWorkerFindsExactlyTheAcknowledgedWrites(t *testing.T) {
	seed := testrun.Seed(t)
	random, noise := rand.New(rand.NewPCG(seed, 0)), rand.NewChaCha8([32]byte{})
	b, ctx := newWriteBed(t), t.Context()
	var model []byte
	var next int64
	for step := range 500 {
		off, data := next, make([]byte, 1+random.IntN(9000))
		_, _ = noise.Read(data)
		var err error
		switch n := random.IntN(100); {
		case n < 2 || next > 6*testUnit:
			size := random.Int64N(4 * testUnit)
			err, next = b.Truncate(ctx, size, false), size
			model, data = append(model, make([]byte, size)...)[:size], nil
		case n < 4:
			b.wantStored(model)
			data = nil
		case n < 6:
			err, data = b.Close(ctx), nil
		case n < 25:
			off = random.Int64N(int64(len(model)) + 20_000)
		}
		if data != nil {
			next = off + int64(len(data))
			model = append(model, make([]byte, max(0, next-int64(len(model))))...)
			copy(model[off:], data)
			err = b.WriteAt(ctx, data, off)
		}
		must(t, err)

		b.mu.Lock() // or an upload could end between the two looks
		found := b.successorLocked()
		if found.head.State != b.head.State || found.head.Size != b.head.Size || !slices.Equal(found.dirtyLocked(), b.dirtyLocked()) {
			t.Fatalf("step %d: found %v of %d bytes with %v; want %v of %d with %v", step,
				found.head.State, found.head.Size, found.dirtyLocked(), b.head.State, b.head.Size, b.dirtyLocked())
		}
		for start, k := range found.chunks {
			if own := b.chunks[start]; !slices.Equal(k.Local, own.Local) || k.Block != own.Block || k.Summed && (!own.Summed || k.Sum != own.Sum) {
				t.Fatalf("step %d: found the chunk %+v; want %+v", step, k, own)
			}
		}
		b.mu.Unlock()
	}
	b.wantStored(model)
}

func TestDeathInAWriteBeyondAGrowingChunkMakesNoHoleCountAsWritten(t *testing.T) {
	b := newWriteBed(t)
	must(t, b.WriteAt(t.Context(), []byte("one"), 0))
	must(t, b.WriteAt(t.Context(), []byte("two"), 3))
	k, err := b.admitLocked(written{Span: span.Span{Start: 100, End: 103}, Time: 1}, chunkAt(testUnit, 0))
	must(t, err)
	_, err = b.put(b.writer.open, k, false, []byte("far"), 100)
	must(t, err)
	if got := b.successor().dirtyLocked(); !slices.Equal(got, span.Set{{Start: 0, End: 6}}) {
		t.Errorf("found %v", got)
	}
}

func TestSequentialAndRepeatedWritesAddNothingToTheJournal(t *testing.T) {
	b := newWriteBed(t)
	write := func(off int64) { must(t, b.WriteAt(t.Context(), []byte("0123456789"), off)) }
	write(0)
	before := b.log.Size()
	for off := int64(10); off < 10_000; off += 10 {
		write(off)
	}
	if b.log.Size() != before {
		t.Errorf("sequential writes added %d bytes", b.log.Size()-before)
	}
	before = b.log.Size()
	for off := int64(9000); off > 0; off -= 10 {
		write(off)
	}
	if added := b.log.Size() - before; added > 2000 { // the first one, and one for each second
		t.Errorf("repeated writes added %d bytes", added)
	}
}

func TestWriterThatGoesBackToEachHeaderSpoilsFewBlocks(t *testing.T) {
	const unit, size = 8 << 20, 4 << 30
	for _, member := range []int64{100 << 10, 5 << 20, 20 << 20, 33 << 20, 80 << 20} {
		var q stageQueue
		chunks, sent, uploads := map[int64]*chunk{}, map[*chunk]bool{}, 0
		write := func(w span.Span, rewrites bool) {
			start := w.Start / unit * unit
			if chunks[start] == nil {
				chunks[start] = &chunk{Start: start}
			}
			delete(sent, chunks[start])
			for _, k := range q.wrote(w, unit, rewrites, chunks[start], w.End == start+unit) {
				sent[k] = true
				uploads++
			}
		}
		const piece = 4 << 10
		for off, header := int64(0), int64(0); off < size; off += piece {
			write(span.Span{Start: off, End: off + piece}, false)
			if off-header >= member {
				write(span.Span{Start: header, End: header + 30}, true)
				header = off
			}
		}
		if uploads < size/unit-maxLag-1 {
			t.Errorf("members of %d KiB: only %d blocks were sent before the end", member>>10, uploads)
		}
		if uploads += len(chunks) - len(sent); uploads*unit > size*13/10 {
			t.Errorf("members of %d KiB: %d uploads for %d blocks", member>>10, uploads, len(chunks))
		}
	}
}
