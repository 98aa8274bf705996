package blocks

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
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

// kernelView returns how many bytes of a slab are in memory, and the flags of its mapping.
func kernelView(t *testing.T, s *slab) (resident int, flags []string) {
	t.Helper()
	at, pages := uintptr(unsafe.Pointer(&s.page[0])), make([]byte, hugePage/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, at, hugePage, uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		t.Fatal(errno)
	}
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	var start, end uintptr
	for line := range strings.Lines(string(smaps)) {
		if rest, found := strings.CutPrefix(line, "VmFlags:"); found && start <= at && at < end {
			flags = strings.Fields(rest)
		} else if name, _, _ := strings.Cut(line, " "); !strings.HasSuffix(name, ":") {
			_, _ = fmt.Sscanf(name, "%x-%x", &start, &end)
		}
	}
	return bytes.Count(pages, []byte{1}) * os.Getpagesize(), flags
}

// It needs Linux 5.14 or later, built with transparent huge pages.
func TestSlabGivesBackItsPagesAndIsUnmappedWithTheLast(t *testing.T) {
	p, s := newTable().pool, newSlab()
	want := func(when string, bytes int, flag string) {
		t.Helper()
		if resident, flags := kernelView(t, s); resident != bytes || !slices.Contains(flags, flag) {
			t.Fatalf("%s, %d bytes are in memory and the flags are %v", when, resident, flags)
		}
	}
	want("at first", hugePage, "hg")
	p.add(s)
	held := []buffer{p.get()}
	held[0].data[0] = 1
	p.trim(0)
	want("after a trim", store.BlockSize, "nh")
	for !p.empty() {
		b := p.get()
		clear(b.data)
		held = append(held, b)
	}
	want("back in use", hugePage, "hg")
	if held[0].data[0] != 1 {
		t.Error("the buffer in use was not spared")
	}
	for _, b := range held {
		p.put(b)
	}
	p.trim(0)
	// The package refuses a mapping that it has unmapped before.
	if !p.empty() || unix.Munmap(s.mapping) == nil {
		t.Error("the slab is still mapped")
	}
}
