package test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

// readOnce is a single pread. File.ReadAt makes several, which the kernel takes for a stream.
func readOnce(t *testing.T, f *File, off, n int) string {
	t.Helper()
	data := make([]byte, n)
	_, err := f.Raw.ReadAt(data, int64(off))
	check(t, err)
	return string(data)
}

func TestBudgetOfAFirstReadIsTheSameForAnySize(t *testing.T) {
	for _, size := range []int{3 * mib, 40 * mib} {
		t.Run(fmt.Sprint(size/mib, "MiB"), func(t *testing.T) {
			data := noise(1, size)
			m := mountWith(t, map[string]string{"big": data})
			got := m.spend(func() { wantText(t, "the start", readOnce(t, m.Open("big", os.O_RDONLY), 0, 4*kib), data[:4*kib]) })
			wantWithin(t, got, budget{testbed.List: 1, testbed.Get: 1})
			wantAtMost(t, "bytes down", got.Down, 128*kib+listingBytes)
		})
	}
}

func TestBudgetOfASequentialReadIsEachByteOnceInFewParallelRequests(t *testing.T) {
	for _, c := range []struct{ size, step int }{{2*mib + 1, 128 * kib}, {19*mib + 777, 4 * kib}, {96 * mib, mib}} {
		t.Run(fmt.Sprint(c.size, "By", c.step), func(t *testing.T) {
			data := noise(2, c.size)
			m := mountWith(t, map[string]string{"big": data})
			m.Proxy.SetLink(slowLink)
			got := m.spend(func() {
				f := m.Open("big", os.O_RDONLY)
				for off := 0; off < c.size; off += c.step {
					wantText(t, "a piece", readOnce(t, f, off, min(c.step, c.size-off)), data[off:min(c.size, off+c.step)])
				}
			})
			wantWithin(t, got, budget{testbed.List: 1, testbed.Get: 24 + c.size/(2*mib)})
			wantAtMost(t, "bytes down", got.Down, int64(c.size+listingBytes))
			if got.Peak < 2 {
				t.Error("nothing was read ahead")
			}
		})
	}
}

func TestBudgetOfInterleavedStreams(t *testing.T) {
	const streams, length, step = 3, 16 * mib, 128 * kib
	data := noise(3, streams*length)
	m := mountWith(t, map[string]string{"big": data})
	got := m.spend(func() {
		f := m.Open("big", os.O_RDONLY)
		for i := range streams * length / step {
			off := i%streams*length + i/streams*step
			wantText(t, "a piece", readOnce(t, f, off, step), data[off:off+step])
		}
	})
	wantWithin(t, got, budget{testbed.List: 1, testbed.Get: streams * length / step / 4})
	wantAtMost(t, "bytes down", got.Down, int64(len(data)+listingBytes))
}

func TestBudgetOfScatteredReadsFollowsTheReadsAndNotTheBlob(t *testing.T) {
	const size, reads = 64 * mib, 20
	data := noise(4, size)
	b := newBed(t)
	b.Store.Put("big", data)
	// The seed is fixed: about one in a thousand puts five reads close together, which is a skim.
	random := rand.New(rand.NewPCG(1, 4))
	for _, c := range []struct {
		name   string
		length int
		offset func(i int) int
	}{
		{"Random", 64 * kib, func(int) int { return random.IntN(size - 64*kib) }},
		{"Tiny", 100, func(int) int { return random.IntN(size - 100) }},
		{"Strided", 64 * kib, func(i int) int { return i * 3 * mib }},
		{"Backwards", 16 * kib, func(i int) int { return size - (i+1)*mib }},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := bedOn(t, b.Store, nil).Mount()
			got := m.spend(func() {
				f := m.Open("big", os.O_RDONLY)
				for i := range reads {
					off := c.offset(i)
					wantText(t, "a record", readOnce(t, f, off, c.length), data[off:off+c.length])
				}
			})
			// The kernel reads ahead at the start of a file.
			wantWithin(t, got, budget{testbed.List: 1, testbed.Get: reads + 4})
			wantAtMost(t, "bytes down", got.Down, reads*400*kib)
		})
	}
}

func TestBudgetOfSeveralMountsReadingAtOnceIsOneDownload(t *testing.T) {
	const mounts = 4
	data := noise(5, 24*mib)
	b := newBed(t)
	b.Store.Put("big", data)
	var all []*Mount
	for range mounts {
		all = append(all, b.Mount())
	}
	b.Proxy.SetLink(slowLink)
	got := b.spend(func() {
		var readers errgroup.Group
		for _, m := range all {
			readers.Go(func() error {
				read, err := os.ReadFile(m.Path("big"))
				if err == nil && string(read) != data {
					err = fmt.Errorf("wrong bytes through %s", m.Dir)
				}
				return err
			})
		}
		check(t, readers.Wait())
	})
	// A mount that did not fetch the bytes has to show that it may read them.
	wantWithin(t, got, budget{testbed.List: mounts, testbed.Stat: mounts, testbed.Get: 40})
	wantAtMost(t, "bytes down", got.Down, int64(len(data)+listingBytes))
}

func TestBudgetOfWarmReadsIsNothing(t *testing.T) {
	files := filesIn("dir", 30, 16*kib)
	files["big"] = noise(6, 9*mib)
	for _, mode := range []string{"ro", "rw", "immutable"} {
		t.Run(mode, func(t *testing.T) {
			m := mountWith(t, files, "-o", mode)
			readAll := func() {
				for name, text := range files {
					m.WantFile(name, text)
				}
			}
			readAll()
			before := m.Status().Operations
			wantWithin(t, m.spend(readAll), nil)
			// The kernel's cache serves them, and on an immutable mount the opens too.
			after := m.Status().Operations
			wantAtMost(t, "READ calls", int(after["READ"]-before["READ"]), len(files)/4)
			if mode == "immutable" {
				wantEqual(t, "OPEN calls", after["OPEN"], before["OPEN"])
			}

			// A new mount downloads nothing, and its key has been proved already.
			m.Remount()
			wantWithin(t, m.spend(readAll), budget{testbed.List: 8})
		})
	}
}

func TestBudgetOfReadingADirectoryIsOneRequestAFile(t *testing.T) {
	for _, c := range []struct {
		name        string
		count, size int
		order       func([]string)
		overlaps    bool
	}{
		{"InOrder", 120, 16 * kib, func([]string) {}, true},
		{"Tiny", 50, 1, func([]string) {}, true},
		{"Larger", 20, 900 * kib, func([]string) {}, true},
		{"Backwards", 40, 16 * kib, slices.Reverse[[]string], false},
		{"Shuffled", 40, 16 * kib, func(s []string) {
			rand.New(rand.NewPCG(testrun.Seed(t), 7)).Shuffle(len(s), func(i, j int) { s[i], s[j] = s[j], s[i] })
		}, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			files := filesIn("dir", c.count, c.size)
			b := newBed(t)
			b.Store.PutAll(files)
			b.Store.PutAll(filesIn("other", 10, kib))
			m, names := b.Mount(), namesOf(files)
			c.order(names)
			m.Proxy.SetLink(slowLink)
			got := m.spend(func() {
				wantEqual(t, "entries", len(m.List("dir")), c.count)
				for _, name := range names {
					m.WantFile(name, files[name])
				}
			})
			wantWithin(t, got, budget{testbed.List: 2, testbed.Get: c.count})
			if c.overlaps && got.Peak < 4 {
				t.Errorf("at most %d requests ran at once, so the next files were not fetched ahead", got.Peak)
			}
		})
	}
}

func TestBudgetOfOneOrTwoFilesHasNoSpeculation(t *testing.T) {
	files := filesIn("dir", 60, 200*kib)
	b := newBed(t)
	b.Store.PutAll(files)
	names := namesOf(files)
	for _, c := range []struct {
		name      string
		listFirst bool
		read      []string
		lists     int
		distinct  int
	}{
		{"One", false, names[:1], 2, 1},
		{"OneAfterAListing", true, names[:1], 2, 1},
		{"OneAgainAndAgain", true, slices.Repeat(names[:1], 10), 2, 1},
		{"Two", true, names[:2], 2, 2},
		{"None", true, nil, 2, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := bedOn(t, b.Store, nil).Mount()
			got := m.spend(func() {
				if c.listFirst {
					m.Sh("ls -l dir")
				}
				for _, name := range c.read {
					m.WantFile(name, files[name])
				}
			})
			wantWithin(t, got, budget{testbed.List: c.lists, testbed.Get: c.distinct})
		})
	}
}

func TestBudgetOfAReaderThatStopsEarlyIsBounded(t *testing.T) {
	files := filesIn("dir", 400, kib)
	m := mountWith(t, files)
	got := m.spend(func() {
		m.List("dir")
		for _, name := range namesOf(files)[:5] {
			m.WantFile(name, files[name])
		}
	})
	wantWithin(t, got, budget{testbed.List: 2, testbed.Get: 5 + 64})
}
