package cache

import (
	"math/rand/v2"
	"slices"
	"testing"

	"blobfused/azure"
	"blobfused/cache/internal/blocks"
	"blobfused/internal/origin"
)

func TestFourShuffledRecordsFetchAZipWholeAndNoOtherFile(t *testing.T) {
	const size = 24 * mib
	b := newReadBed(t, 2*size)
	store, err := b.origin.Store("c")
	must(t, err)
	for name, c := range map[string]struct {
		end   string
		whole bool
	}{"zip": {"PK\x05\x06" + string(make([]byte, 18)), true}, "parquet": {"PAR1", false}} {
		must(t, store.Put(t.Context(), name, append(make([]byte, size-len(c.end)), c.end...), nil))
		object, err := store.Stat(t.Context(), name)
		must(t, err)
		r := b.mount(accountKey).Reader(&azure.Blob{Name: name, ETag: object.ETag, Size: size})
		got := b.spend(func() {
			for _, off := range []int64{size - 4096, 10 * mib, 18 * mib, 5 * mib, 15 * mib} {
				_, err := r.ReadAt(t.Context(), make([]byte, 4096), off)
				must(t, err)
			}
		})
		if c.whole && got.Down != size || !c.whole && got.Down > mib {
			t.Errorf("%s: %d bytes were downloaded", name, got.Down)
		}
		if from := b.cache.disk.blocks.Sources(r.inMemory(), blocks.Range{First: 100, End: 101}); c.whole && from[0] == nil {
			t.Errorf("%s has left memory before it was read", name)
		}
	}
}

// skim reads 4 KiB of about every step bytes of a blob.
func (b *readBed) skim(r *Reader, step int64) {
	random := rand.New(rand.NewPCG(1, 1))
	for off := step; off < r.blob.Size; off += step*3/4 + random.Int64N(step/2) {
		must(b.t, b.read(r, off, 4096))
	}
}

func TestSkimFetchesItsGapsOnceAndKeepsNoneInMemory(t *testing.T) {
	const size = 32 * mib
	b := newReadBed(t, 2*size, origin.NewFile("f", size))
	r := b.mount(accountKey).Reader(b.blob("f"))
	if got := b.spend(func() { b.skim(r, 200<<10) }); got.Down < size-mib || got.Down > size {
		t.Errorf("%d bytes were downloaded", got.Down)
	}
	behind := b.cache.disk.blocks.Sources(r.inMemory(), blocks.Range{First: 32, End: 192})
	if slices.ContainsFunc(behind, func(source any) bool { return source != nil }) {
		t.Error("blocks that the reader skipped are still in memory")
	}
}

func TestSkimLeavesGapsThatItsCapWouldMakeSlow(t *testing.T) {
	const size = 32 * mib
	b := newReadBed(t, 2*size, origin.NewFile("f", size))
	v := b.mount(accountKey)
	v.cap.Store(10 * mib)
	if got := b.spend(func() { b.skim(v.Reader(b.blob("f")), mib/2) }); got.Down > size/2 {
		t.Errorf("%d bytes were downloaded", got.Down)
	}
}
