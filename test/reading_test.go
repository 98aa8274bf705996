package test

// The ways in which data sets and large files are read, with what each may cost.
// The long forms have the sizes at which users met the cost.

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

// mountPlain is mountWith for a test that moves too many bytes for the race detector.
func mountPlain(t *testing.T, blobs map[string]string, flags ...string) *Mount {
	t.Helper()
	b := newPlainBed(t)
	b.Store.PutAll(blobs)
	return b.Mount(flags...)
}

func randomOrder(t *testing.T, n int) []int {
	return rand.New(rand.NewPCG(testrun.Seed(t), 1)).Perm(n)
}

// wantFileUncached reads a file, and drops the kernel's copy so that the next read reaches the mount.
func (m *Mount) wantFileUncached(name, want string) {
	m.t.Helper()
	f := m.Open(name, os.O_RDONLY)
	defer f.Close()
	wantText(m.t, name, f.ReadAll(), want)
	check(m.t, unix.Fadvise(f.FD(), 0, 0, unix.FADV_DONTNEED))
}

func TestWarmDataSetIsReadShuffledWithNoDownload(t *testing.T) {
	count := sized(2_000, 50_000)
	set := testbed.Synthetic{Prefix: "set/", Count: count, Name: func(i int) string { return fmt.Sprintf("%03d/%06d", i/1000, i) }}
	b := newPlainBed(t)
	b.Proxy.Synthesize(set)
	m := b.Mount("--subdirectory=set", "--file-cache-timeout-in-seconds=3600")
	warming := m.spend(func() { m.Supervisor.Must("warm", m.Dir) })
	wantEqual(t, "downloads to warm it", warming.Total(testbed.Get), count)

	readAll := func() {
		var readers errgroup.Group
		readers.SetLimit(8)
		for _, i := range randomOrder(t, count) {
			readers.Go(func() error {
				got, err := os.ReadFile(m.Path(set.Name(i)))
				if err == nil && string(got) != set.Prefix+set.Name(i) {
					err = fmt.Errorf("%s holds %q", set.Name(i), got)
				}
				return err
			})
		}
		check(t, readers.Wait())
	}
	wantWithin(t, m.spend(readAll), budget{testbed.List: 30 + count/100})
	wantEqual(t, "bytes fetched for readers", m.Status().FetchedBytes, 0)

	// The proof that the key may read outlasts the mount and the supervisor.
	wantEqual(t, "the exit status", m.Supervisor.Stop().Code, 0)
	m = b.Mount("--subdirectory=set", "--file-cache-timeout-in-seconds=3600")
	wantWithin(t, m.spend(readAll), budget{testbed.List: 30 + count/100})
}

func TestAnotherContainerSASProvesItselfOnce(t *testing.T) {
	files := filesIn("dir", 40, kib)
	m := mountWith(t, files)
	m.Supervisor.Must("warm", m.Dir)
	other := m.MountSAS("rl")
	got := m.spend(func() {
		for _, name := range namesOf(files) {
			other.WantFile(name, files[name])
		}
	})
	wantWithin(t, got, budget{testbed.List: 8, testbed.Stat: 1})
	wantEqual(t, "proofs", got.Total(testbed.Stat), 1)
}

func TestHeadOfALargeBlobDownloadsLittle(t *testing.T) {
	data := noise(1, sized(32, 96)*mib)
	m := mountPlain(t, map[string]string{"big": data})
	got := m.spend(func() { wantText(t, "the head", m.Sh("head -c 1M big"), data[:mib]) })
	wantWithin(t, got, budget{testbed.List: 1, testbed.Get: 12})
	wantAtMost(t, "bytes down", got.Down, 8*mib)
}

func TestColumnReaderDownloadsAtMostTwiceWhatItWants(t *testing.T) {
	const column, group = 4 * mib, 25 * mib
	groups := sized(5, 20)
	data := noise(2, groups*group)
	b := newPlainBed(t)
	b.Store.Put("table", data)
	for _, first := range []int{0, 7*mib + 12345} {
		m := b.Elsewhere().Mount()
		got := m.spend(func() {
			f := m.Open("table", os.O_RDONLY)
			for off := first; off < len(data); off += group {
				wantText(t, "a column", readOnce(t, f, off, column), data[off:off+column])
			}
		})
		wantWithin(t, got, budget{testbed.List: 1, testbed.Get: 2 * groups * column / mib})
		wantAtMost(t, "bytes down", got.Down, int64(2*groups*column))
	}
}

func TestRandomMembersOfAZipCostFewRequests(t *testing.T) {
	const members, memberSize, wanted = 4750, 16 * kib, 500
	content := noise(3, members*memberSize)
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for i := range members {
		member, err := w.CreateHeader(&zip.FileHeader{Name: fmt.Sprint(i), Method: zip.Store})
		check(t, err)
		_, err = io.WriteString(member, content[i*memberSize:][:memberSize])
		check(t, err)
	}
	check(t, w.Close())
	m := mountPlain(t, map[string]string{"set.zip": archive.String()})
	m.Proxy.SetLink(testbed.Link{Latency: 20 * time.Millisecond})
	got := m.spend(func() {
		// zipfile checks each member's CRC.
		read := python(m.Dir, fmt.Sprintf(`import random, zipfile
z = zipfile.ZipFile("set.zip")
print(sum(len(z.read(name)) for name in random.Random(1).sample(z.namelist(), %d)))`, wanted))
		wantEqual(t, "bytes read", read.Must(t), fmt.Sprintln(wanted*memberSize))
	})
	wantWithin(t, got, budget{testbed.List: 4, testbed.Get: 120})
	wantAtMost(t, "bytes down", got.Down, int64(archive.Len())*21/20)
}

func TestStridedChunksOfHDF5AreFetchedTogether(t *testing.T) {
	const chunk, every = 64 * kib, 8
	chunks := sized(100, 200)
	prelude := fmt.Sprintf("import h5py, numpy as np\nrows, width, every = %d, %d, %d\n", chunks*every, chunk/4, every)
	local := tempDir(t)
	python(local, prelude+`with h5py.File("a.h5", "w") as f:
    f.create_dataset("d", data=np.arange(rows * width, dtype="u4").reshape(rows, width), chunks=(1, width))`).Must(t)
	data, err := os.ReadFile(filepath.Join(local, "a.h5"))
	check(t, err)
	m := mountPlain(t, map[string]string{"a.h5": string(data)})
	m.Proxy.SetLink(slowLink)
	got := m.spend(func() {
		python(m.Dir, prelude+`with h5py.File("a.h5") as f:
    d = f["d"]
    for i in range(0, rows, every):
        assert (d[i] == np.arange(i * width, (i + 1) * width)).all()`).Must(t)
	})
	wantWithin(t, got, budget{testbed.List: 4, testbed.Get: len(data)/mib + 16})
	wantAtMost(t, "bytes down", got.Down, int64(len(data))*21/20)
	if got.Peak < 6 {
		t.Errorf("at most %d requests ran at once, so each chunk waited for a round trip", got.Peak)
	}
}

func TestMappedFileCostsAtMostARequestForEachMiB(t *testing.T) {
	const piece = 2 * mib
	data := noise(4, sized(48, 512)*mib)
	b := newPlainBed(t)
	// Blocks skip a disk that is a quarter of memory-mb behind, and may then be
	// downloaded again. With this much memory, a busy disk cannot change the counts.
	b.Supervisor.Configure(fmt.Sprintf("memory-mb: %d\n", 5*len(data)/mib))
	b.Store.Put("model", data)
	m := b.Mount()
	got := m.spend(func() {
		// Another process takes the faults, so that a slow one cannot stop this runtime.
		order := strings.Fields(strings.Trim(fmt.Sprint(randomOrder(t, len(data)/piece)), "[]"))
		copied := python(m.Dir, fmt.Sprintf(`import mmap, sys
f = open("model", "rb")
model = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)
pieces = {i: model[i * %[1]d:(i + 1) * %[1]d] for i in map(int, sys.argv[1:])}
for i in sorted(pieces):
    sys.stdout.buffer.write(pieces[i])`, piece), order...)
		wantText(t, "the model", copied.Must(t), data)
	})
	wantWithin(t, got, budget{testbed.List: 4, testbed.Get: len(data) / mib * 9 / 8})
	wantAtMost(t, "bytes down", got.Down, int64(len(data)+listingBytes))
}

func TestShuffledSetOfTwiceTheCacheIsDownloadedOnceAnEpoch(t *testing.T) {
	// The long form has larger files rather than many. A mount first lists one entry, which
	// takes Azurite 10 s if that entry is a directory of 4,096 blobs, and 0.4 s for 1,024.
	count, size := sized(256, 1024), sized(128, 512)*kib
	files := filesIn("set", count, size)
	m, names := mountPlain(t, files, fmt.Sprint("--cache-size-mb=", count*size/2/mib)), namesOf(files)
	random := rand.New(rand.NewPCG(testrun.Seed(t), 2))
	for range 2 {
		got := m.spend(func() {
			m.List("set")
			for _, i := range random.Perm(count) {
				m.wantFileUncached(names[i], files[names[i]])
			}
		})
		wantWithin(t, got, budget{testbed.List: 4, testbed.Get: count * 6 / 5})
		wantAtMost(t, "bytes down", got.Down, int64(count*size*6/5))
	}
}

func TestHotFileOutlastsOthersThatFillTheCache(t *testing.T) {
	size := sized(1, 8) * mib
	others, hot := filesIn("other", 24, size), noise(5, size)
	b := newPlainBed(t)
	b.Store.PutAll(others)
	b.Store.Put("hot", hot)
	for name, between := range map[string]bool{"RereadBetweenOthers": true, "OneScanOfTwiceTheCache": false} {
		t.Run(name, func(t *testing.T) {
			elsewhere := bedOn(t, b.Store, nil)
			elsewhere.Supervisor.Binary = b.Supervisor.Binary
			limit := fmt.Sprint("--cache-size-mb=", 12*size/mib)
			m := elsewhere.Mount(limit)
			m.spend(func() { m.WantFile("hot", hot) })
			// The kernel serves these reads, so the mount sees only the opens.
			m.WantFile("hot", hot)
			for _, name := range namesOf(others) {
				if m.WantFile(name, others[name]); between {
					m.WantFile("hot", hot)
				}
			}
			wantEqual(t, "the exit status", m.Supervisor.Stop().Code, 0)

			m = elsewhere.Mount(limit)
			wantWithin(t, m.spend(func() { m.WantFile("hot", hot) }), budget{testbed.List: 1})
			first := namesOf(others)[0]
			if m.spend(func() { m.WantFile(first, others[first]) }).Total(testbed.Get) == 0 {
				t.Error("the others did not fill the cache")
			}
		})
	}
}

func TestReadAndFetchedBytesGiveTheHitRate(t *testing.T) {
	data := noise(6, 3*mib+5)
	m := mountWith(t, map[string]string{"file": data})
	for pass := uint64(1); pass <= 2; pass++ {
		m.spend(func() { m.wantFileUncached("file", data) })
		status := m.Status()
		wantEqual(t, "bytes read", status.ReadBytes, pass*uint64(len(data)))
		wantEqual(t, "bytes fetched", status.FetchedBytes, uint64(len(data)))
	}
}

// Only the least time is checked, which a busy machine cannot fail.
func TestCapsSlowTheirOwnMount(t *testing.T) {
	files := filesIn("small", 30, kib)
	files["big"] = noise(7, 6*mib)
	b := newBed(t)
	b.Store.PutAll(files)
	for _, c := range []struct {
		flag  string
		names []string
	}{{"--cap-mbps-read=16", []string{"big"}}, {"--cap-iops=10", namesOf(files)[1:]}} {
		m := b.Elsewhere().Mount(c.flag)
		began := time.Now()
		for _, name := range c.names {
			m.WantFile(name, files[name])
		}
		if took := time.Since(began); took < 2*time.Second {
			t.Errorf("with %s, three seconds' worth took %v", c.flag, took)
		}
	}
}
