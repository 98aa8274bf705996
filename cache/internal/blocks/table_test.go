package blocks

import (
	"errors"
	"testing"
	"time"

	"blobfused/cache/internal/store"
	"blobfused/internal/testrun"
)

const mib = 1 << 20

var file = File{Owner: "container", File: store.NewFile("f", "1", 1<<30)}

// newTable has room for 8 MiB of blocks.
func newTable() *Table {
	t := NewTable(16 * mib)
	t.budget.heap = func() int64 { return 0 }
	return t
}

func publish(t *Table, claimed []*Block, stored bool) {
	for _, b := range claimed {
		t.Buffer(b)[0] = byte(b.Index())
		t.Publish(b, stored)
	}
}

func present(t *Table, r Range) (n int) {
	for _, source := range t.Sources(file, r) {
		if source != nil {
			n++
		}
	}
	return n
}

func TestBlockIsClaimedOnceWithItsAbsentNeighbours(t *testing.T) {
	table := newTable()
	table.Guess(file, Range{6, 7}, true, "guess")
	held, claimed := table.Acquire(file, Range{2, 4}, Range{1, 8}, "first")
	if len(held) != 2 || len(claimed) != 5 || claimed[0].Index() != 1 {
		t.Fatalf("%d held and %d claimed", len(held), len(claimed))
	}
	again, more := table.Acquire(file, Range{3, 4}, Range{0, 8}, "second")
	if len(more) != 0 || again[0] != held[1] || !again[0].Pending() {
		t.Fatal("the second reader does not wait for the first one's block")
	}
	failure := errors.New("failed")
	table.Fail(claimed, failure)
	if _, err := again[0].Result(); !errors.Is(err, failure) || present(table, Range{0, 8}) != 1 {
		t.Errorf("after a failure the result is %v", err)
	}
}

func TestBlockLeavesOnceItIsReadAndStored(t *testing.T) {
	table := newTable()
	held, claimed := table.Acquire(file, Range{0, 1}, Range{0, 1}, "")
	table.Buffer(claimed[0])
	table.HoldForDisk(claimed[0])
	publish(table, claimed, false)
	table.Release(held[0], store.BlockSize)
	if present(table, Range{0, 1}) != 1 {
		t.Fatal("it left before the disk had it")
	}
	table.Stored(claimed[0], true)
	if present(table, Range{0, 1}) != 0 || table.used != 0 || len(table.pool.free) != hugePage/store.BlockSize {
		t.Errorf("%d bytes are still used", table.used)
	}
}

func TestSkippedGuessesMakeRoomForThoseStillWanted(t *testing.T) {
	table, wanted := newTable(), Range{1000, 1008}
	publish(table, table.Guess(file, wanted, true, ""), false)
	for first := uint32(0); first < 256; first += 8 {
		publish(table, table.Guess(file, Range{first, first + 8}, true, ""), first%16 == 0)
		table.Pass(file, Range{first, first + 8})
	}
	if got := present(table, wanted); got != 8 {
		t.Errorf("%d of 8 wanted blocks are left", got)
	}
}

func TestBlockStaysForAnotherMountThatStreamsTheFile(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		table := newTable()
		staysAfterRead := func(i uint32) bool {
			held, claimed := table.Acquire(file, Range{i, i + 1}, Range{i, i + 1}, "")
			publish(table, claimed, true)
			table.Release(held[0], store.BlockSize)
			return present(table, Range{i, i + 1}) == 1
		}
		table.Allowance("a", "stream", Position{file, 0})
		if staysAfterRead(0) {
			t.Error("a block stayed though one mount reads the file")
		}
		table.Allowance("b", "stream", Position{file, 0})
		if !staysAfterRead(1) {
			t.Error("a block left before the second mount had read it")
		}
		time.Sleep(3 * max(claimLife, spentLife))
		if present(table, Range{1, 2}) != 0 || staysAfterRead(2) {
			t.Error("blocks still stay after the streams have ended")
		}
	})
}

func TestScatteredReadsPushOutNeitherGuessesNorHeldBlocks(t *testing.T) {
	table := newTable()
	publish(table, table.Guess(file, Range{0, 32}, true, ""), false)
	kept, claimed := table.Acquire(file, Range{77, 78}, Range{77, 78}, "")
	publish(table, claimed, false)
	for i := uint32(100); i < 1000; i++ {
		held, claimed := table.Acquire(file, Range{i, i + 1}, Range{i, i + 1}, "")
		publish(table, claimed, false)
		table.Release(held[0], 1)
	}
	if data, _ := kept[0].Result(); data[0] != 77 || present(table, Range{0, 32}) != 32 || table.used > 8*mib+overhead {
		t.Errorf("%d guesses are left, and %d bytes are used", present(table, Range{0, 32}), table.used)
	}
}

func TestDiskIsSkippedOnlyWhenItIsFarBehindTheReader(t *testing.T) {
	table := newTable()
	for _, b := range table.Guess(file, Range{0, 56}, true, "") {
		table.Buffer(b)
		if !table.HoldForDisk(b) {
			t.Fatal("a burst of guesses skipped the disk")
		}
		table.Publish(b, false)
	}
	held, _ := table.Acquire(file, Range{0, 40}, Range{0, 40}, "")
	for _, b := range held {
		table.Release(b, store.BlockSize)
	}
	next := table.Guess(file, Range{56, 57}, true, "")[0]
	table.Buffer(next)
	if table.HoldForDisk(next) || table.Allowance("mount", "stream", Position{}) > 2*mib {
		t.Error("5 MiB of 8 have been read and wait for the disk, and it is still given more")
	}
}

func TestIdleTableGivesBackItsMemory(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		table := newTable()
		publish(table, table.Guess(file, Range{0, 32}, true, ""), false)
		time.Sleep(unreadLife + 3*spentLife)
		table.mu.Lock()
		defer table.mu.Unlock()
		if table.used != 0 || !table.pool.empty() || table.sweeper != nil {
			t.Errorf("%d bytes are used and %d buffers kept", table.used, len(table.pool.free))
		}
	})
}

func TestAllowanceIsSharedByMountAndShrinksAsTheHeapGrows(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		table := newTable()
		want := func(mount, claimant string, bytes int64) {
			t.Helper()
			if got := table.Allowance(mount, claimant, Position{}); got != bytes {
				t.Errorf("%s of %s may have %d bytes, want %d", claimant, mount, got, bytes)
			}
		}
		want("a", "1", 7*mib)
		want("a", "2", 7*mib/2)
		want("b", "1", 7*mib/2)
		want("a", "1", 7*mib/4)
		table.Leave("a", "2")
		want("a", "1", 7*mib/2)
		time.Sleep(2 * claimLife)
		table.budget.heap = func() int64 { return 10 * mib }
		want("a", "1", 7*mib/2)
	})
}

func TestStreamsAtOnePlaceShareOneAllowance(t *testing.T) {
	table := newTable()
	model, other := File{Owner: "container"}, File{Owner: "another"}
	for i, c := range []struct {
		mount string
		at    Position
		want  int64
	}{
		{"a", Position{model, 0}, 7 * mib},
		{"b", Position{model, mib}, 7 * mib},
		{"a", Position{model, mib}, 7 * mib},
		{"b", Position{model, 100 * mib}, 7 * mib / 2},
		{"c", Position{other, mib}, 7 * mib / 3},
	} {
		if got := table.Allowance(c.mount, "stream", c.at); got != c.want {
			t.Errorf("step %d: the allowance is %d, want %d", i, got, c.want)
		}
	}
}

func TestHotKeepsItsOwnCopy(t *testing.T) {
	hot, data := NewHot(mib), []byte("block")
	if hot.Get("key") != nil {
		t.Error("an empty cache has a value")
	}
	hot.Set("key", data)
	data[0] = 'x'
	hot.cache.Load().Wait()
	if got := string(hot.Get("key")); got != "block" {
		t.Errorf("got %q", got)
	}
}
