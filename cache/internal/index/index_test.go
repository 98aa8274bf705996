package index

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"blobfused/cache/internal/folder"
	"blobfused/internal/testrun"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newFolder(t *testing.T) *folder.Folder {
	dir := folder.New(t.TempDir(), "private", "clean", false)
	must(t, dir.Make())
	t.Cleanup(dir.Close)
	return dir
}

func open(t *testing.T, dir *folder.Folder) *Index {
	x := Open(dir, "index", func(err error) { t.Error(err) })
	t.Cleanup(x.Abandon)
	return x
}

func TestChangesShowAtOnceAndReachTheDiskSoon(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		dir := newFolder(t)
		x := open(t, dir)
		x.Apply(Changes{"kept": []byte("1")})
		time.Sleep(commitDelay)
		synctest.Wait()
		x.Apply(Changes{"lost": []byte("2"), "kept": nil})
		if x.Get("kept") != nil || x.Get("lost") == nil {
			t.Error("a change does not show before its commit")
		}
		x.Abandon()
		if x = open(t, dir); string(x.Get("kept")) != "1" || x.Get("lost") != nil {
			t.Error("a kill did not leave the last commit")
		}
	})
}

func TestIdleIndexClosesItsFileAndNoticesItsRemoval(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		dir := newFolder(t)
		x := open(t, dir)
		x.Apply(Changes{"key": []byte("value")})
		for range 2 {
			time.Sleep(3 * parkAfter)
			synctest.Wait()
			if !x.file.parked || string(x.Get("key")) != "value" {
				t.Fatal("the file was not closed, or not opened again")
			}
		}
		time.Sleep(3 * parkAfter)
		dir.Remove("index")
		if x.Damage() == nil {
			t.Error("the removal went unnoticed")
		}
	})
}

func TestDamageThatIsFoundWhileTheFileClosesIsKept(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		x := open(t, newFolder(t))
		x.Apply(Changes{"key": []byte("value")})
		time.Sleep(3 * parkAfter)
		synctest.Wait()
		x.file.fail(errors.New("a slow lookup met a bad page"))
		if x.Damage() == nil {
			t.Error("opening the file again forgot the damage")
		}
	})
}

// A killed worker keeps its descriptors for as long as the kernel holds one of its threads.
func TestIndexOpensWhileADeadWorkerStillHasItOpen(t *testing.T) {
	dir := newFolder(t)
	dead := open(t, dir)
	dead.Apply(Changes{"kept": []byte("1")})
	must(t, dead.Commit())
	x := open(t, dir)
	if must(t, x.Damage()); string(x.Get("kept")) != "1" {
		t.Errorf("got %q", x.Get("kept"))
	}
}

func TestDamageReadsAsMissing(t *testing.T) {
	dir := newFolder(t)
	path := filepath.Join(dir.Path(), "index")
	x := open(t, dir)
	x.Apply(Changes{"a": []byte("first value"), "b": []byte("second value")})
	must(t, x.Close())
	data, err := os.ReadFile(path)
	must(t, err)
	must(t, os.WriteFile(path, bytes.ReplaceAll(data, []byte("first"), []byte("worst")), 0o600))
	if x = open(t, dir); x.Get("a") != nil || x.Get("b") == nil {
		t.Error("a changed value was not told from a whole one")
	}
	must(t, os.Truncate(path, 0)) // under the mapping
	if x.Get("b") != nil || x.Damage() == nil {
		t.Error("a file that was cut short went unnoticed")
	}
}

func TestFileThatWasCutShortIsNotOpened(t *testing.T) {
	dir := newFolder(t)
	x := open(t, dir)
	x.Apply(Changes{"a": []byte("first"), "z": make([]byte, 1<<20)})
	must(t, x.Commit())
	x.Apply(Changes{"b": []byte("second")})
	must(t, x.Commit())
	x.Apply(Changes{"c": []byte("third")}) // the list of free pages is now near the start
	must(t, x.Close())
	path := filepath.Join(dir.Path(), "index")
	info, err := os.Stat(path)
	must(t, err)
	must(t, os.Truncate(path, info.Size()/2))
	if err := open(t, dir).Damage(); err == nil {
		t.Error("the file was opened")
	}
}

// Get reads bbolt's pages itself, so this holds it to bbolt's own cursor, and both to a map.
func TestGetAgreesWithAScanOfADeepTree(t *testing.T) {
	random := rand.New(rand.NewPCG(testrun.Seed(t), 1))
	key := func(i int) string { return fmt.Sprintf("%05d%s", i, strings.Repeat("k", i%7*i%900)) }
	const keys = 3000
	x, want := open(t, newFolder(t)), map[string][]byte{}
	for range 5 {
		changes := Changes{}
		for range keys / 2 {
			k := key(random.IntN(keys))
			size := []int{0, 10, 300, 9000}[random.IntN(4)] // the largest takes several pages
			changes[k] = bytes.Repeat([]byte{byte(random.Uint32())}, size)
			if want[k] = changes[k]; random.IntN(4) == 0 {
				changes[k] = nil
				delete(want, k)
			}
		}
		x.Apply(changes)
		must(t, x.Commit())
		scanned := map[string][]byte{}
		x.Scan("", "", func(k string, value []byte) bool {
			scanned[k] = value
			return true
		})
		if !maps.EqualFunc(scanned, want, bytes.Equal) {
			t.Fatal("the scan differs from the map")
		}
		if x.Get("!") != nil {
			t.Fatal("a key before the first has a value")
		}
		for i := range keys + 1 {
			k := key(i)
			if got := x.Get(k); !bytes.Equal(got, want[k]) || (got == nil) != (want[k] == nil) {
				t.Fatalf("key %d has %d bytes, want %d", i, len(got), len(want[k]))
			}
		}
	}
	must(t, x.Damage())
}

func TestPageThatIsItsOwnChildIsDamage(t *testing.T) {
	page := make([]byte, 4096) // page 0, whose one element leads to page 0
	native.PutUint16(page[8:], branchFlag)
	native.PutUint16(page[10:], 1)
	looped := &tree{read: func(p []byte, _ int64) error { copy(p, page); return nil }, pageSize: len(page)}
	if err := guard(func() { looped.lookup([]byte("key")) }); err == nil || !strings.Contains(err.Error(), "loop") {
		t.Errorf("got %v", err)
	}
}

// manyKeys sets enough keys to one value for a tree with branches.
func manyKeys(value string) Changes {
	changes := Changes{}
	for i := range 5000 {
		changes[fmt.Sprintf("%0100d", i)] = []byte(value)
	}
	return changes
}

func TestLookupReadsOnlyALeafOnceItKnowsTheBranches(t *testing.T) {
	x, keys := open(t, newFolder(t)), manyKeys("value")
	x.Apply(keys)
	must(t, x.Commit())
	reads, read := 0, x.file.tree.read
	x.file.tree.read = func(p []byte, off int64) error { reads++; return read(p, off) }
	for range 2 {
		reads = 0
		for key := range keys {
			x.Get(key)
		}
	}
	if reads != len(keys) {
		t.Errorf("%d lookups read %d pages", len(keys), reads)
	}
}

func TestSlowLookupKeepsItsPagesFromLaterCommits(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		x, key := open(t, newFolder(t)), fmt.Sprintf("%0100d", 1234)
		x.Apply(manyKeys("first"))
		must(t, x.Commit())
		disk, read := make(chan struct{}), x.file.tree.read
		x.file.tree.read = func(p []byte, off int64) error { <-disk; return read(p, off) }
		slow := make(chan []byte)
		go func() { slow <- x.Get(key) }()
		synctest.Wait()
		go func() {
			for _, value := range []string{"later", "again", "still"} {
				x.Apply(manyKeys(value))
				_ = x.Commit() // the values show whether it worked
			}
		}()
		synctest.Wait()
		if got := string(x.file.get([]byte(key))); got != "later" {
			t.Errorf("meanwhile another lookup got %q", got)
		}
		close(disk)
		if got := string(<-slow); got != "first" {
			t.Errorf("the slow lookup got %q", got)
		}
		synctest.Wait()
		must(t, x.Damage())
	})
}
