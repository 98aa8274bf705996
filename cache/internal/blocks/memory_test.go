package blocks

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/store"
	"blobfused/internal/testrun"
)

func pooled(t *Table) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pool.freeBytes()
}

func TestPrepareStaysWithinTheStreamAndTheBudgetAndIsGivenBack(t *testing.T) {
	for _, c := range []struct{ memory, stream, want int64 }{
		{16 * mib, mib, 0}, {16 * mib, 5 * mib, 4 * mib}, {16 * mib, 1 << 40, 6 * mib}, {8192 * mib, 1 << 40, maxPrepared},
	} {
		testrun.OnFakeClock(t, func(t *testing.T) {
			table := newTable()
			table.budget.memory = c.memory
			for range 3 {
				table.Prepare(c.stream)
			}
			synctest.Wait()
			if got := pooled(table); got != c.want {
				t.Errorf("%+v: prepared %d", c, got)
			}
			time.Sleep(3 * spentLife)
			if got := pooled(table); got != 0 {
				t.Errorf("%+v: %d bytes are kept", c, got)
			}
		})
	}
}

func TestDownloadsThatBeginTogetherShareSlabs(t *testing.T) {
	const blocks = 2 * hugePage / store.BlockSize
	table := newTable()
	claimed := table.Guess(file, Range{0, blocks}, true, "")
	var downloads sync.WaitGroup
	for i := range claimed {
		downloads.Go(func() { publish(table, claimed[i:i+1], false) })
	}
	downloads.Wait()
	if spare := pooled(table); spare != 0 {
		t.Errorf("%d bytes too many were mapped", spare)
	}
	for _, b := range claimed {
		if data, _ := b.Result(); data[0] != byte(b.Index()) {
			t.Errorf("block %d has the bytes of block %d", b.Index(), data[0])
		}
	}
}

func TestSlabIsAlignedAndIsUnmappedWithItsLastPage(t *testing.T) {
	p, s := newTable().pool, newSlab()
	if at := uintptr(unsafe.Pointer(&s.page[0])); at%hugePage != 0 {
		t.Errorf("the page is at %#x", at)
	}
	p.add(s)
	held := p.get()
	held.data[0] = 1
	p.trim(0)
	reused := p.get()
	if reused.slab != s || &reused.data[0] == &held.data[0] || held.data[0] != 1 {
		t.Fatal("trimming did not spare the buffer in use, or lost the others")
	}
	p.put(held)
	p.put(reused)
	p.trim(0)
	// The package refuses a mapping that it has unmapped before.
	if !p.empty() || unix.Munmap(s.mapping) == nil {
		t.Error("the slab is still mapped")
	}
}
