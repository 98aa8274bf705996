package test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

// The usual forms do less work, so they get a smaller budget to fill.
var growthBudget = sized[int64](48*mib, 256*mib)

// keeperMemory is what the keeper and the two copies of the program's text add
// to the worker's budget.
const keeperMemory = 44 * mib

// mountSynthetic mounts count made-up blobs.
func mountSynthetic(t *testing.T, count int, name func(int) string, flags ...string) *Mount {
	t.Helper()
	b := newPlainBed(t)
	b.Supervisor.Configure(fmt.Sprintf("memory-mb: %d\n", growthBudget/mib))
	b.Proxy.Synthesize(testbed.Synthetic{Prefix: "made-up/", Count: count, Name: name})
	return b.Mount(append(flags, "--subdirectory=made-up")...)
}

// inQuarters does count steps, a few at a time, and logs what has grown after each quarter.
// It returns how many files the supervisor has on disk at the end.
func inQuarters(m *Mount, count int, step func(i int) error) (files int64) {
	m.t.Helper()
	for quarter := range 4 {
		var steps errgroup.Group
		steps.SetLimit(4)
		for i := quarter * count / 4; i < (quarter+1)*count/4; i++ {
			steps.Go(func() error { return step(i) })
		}
		check(m.t, steps.Wait())
		files = diskUsage(m.t, m.Supervisor.Dir).files
		m.t.Logf("after %d: %d MiB, %d inodes, %d cache files, %d requests",
			(quarter+1)*count/4, m.Supervisor.Memory("VmRSS")/mib, m.Status().Inodes, files, m.Proxy.Counts().Total())
	}
	wantMemory(m.t, m.Supervisor, growthBudget+keeperMemory)
	return files
}

func TestGrowthFromStattingNames(t *testing.T) {
	testrun.Slow(t)
	count := sized(28_000, 1_000_000)
	name := func(i int) string { return fmt.Sprintf("%08d", i) }
	m := mountSynthetic(t, count/2, func(i int) string { return name(2 * i) })
	inQuarters(m, count, func(i int) error {
		var st syscall.Stat_t
		if err := syscall.Stat(m.Path(name(i)), &st); i%2 == 0 && err != nil || i%2 == 1 && !os.IsNotExist(err) {
			return fmt.Errorf("stat of %s: %w", name(i), err)
		}
		return nil
	})
	wantAtMost(t, "requests", m.Proxy.Counts().Total(), 2*count+10)
}

func TestGrowthFromListingOneHugeDirectory(t *testing.T) {
	testrun.Slow(t)
	count := sized(60_000, 1_000_000)
	m := mountSynthetic(t, count, func(i int) string { return fmt.Sprintf("%08d", i) })
	sizes := python(m.Dir, `import os; print(sum(entry.stat().st_size == 16 for entry in os.scandir(".")))`)
	wantEqual(t, "files of the right size", sizes.Must(t), fmt.Sprintln(count))
	wantAtMost(t, "requests", m.Proxy.Counts().Total(), count/100)
	t.Logf("%d inodes, requests %v", m.Status().Inodes, m.Proxy.Counts().Requests)
	wantMemory(t, m.Supervisor, growthBudget+keeperMemory)
}

func TestGrowthFromReadersThatHoldADirectoryOpen(t *testing.T) {
	testrun.Slow(t)
	count := sized(30_000, 200_000)
	m := mountSynthetic(t, count, func(i int) string { return fmt.Sprintf("%08d", i) })
	counts := python(m.Dir, `
import itertools, os, sys
readers = [os.scandir(".") for _ in range(10)]
# A reader that reaches the end closes its directory, so each stops one short.
print({sum(1 for _ in itertools.islice(reader, int(sys.argv[1]) - 1)) + 1 for reader in readers})
`, fmt.Sprint(count))
	wantEqual(t, "the counts of names", counts.Must(t), fmt.Sprintf("{%d}\n", count))
	wantMemory(t, m.Supervisor, growthBudget+keeperMemory)
}

// There are more names than memory holds, so most are answered from the disk.
func TestGrowthFromStattingAnImmutableDataSet(t *testing.T) {
	testrun.Slow(t)
	count := sized(40_000, 1_000_000)
	for _, perDirectory := range []int{1000, count} {
		t.Run(fmt.Sprint(perDirectory), func(t *testing.T) {
			name := func(i int) string { return fmt.Sprintf("%04d/%08d", i/perDirectory, i) }
			m, order := mountSynthetic(t, count, name, "--immutable"), rand.New(rand.NewPCG(testrun.Seed(t), 1)).Perm(count)
			inQuarters(m, count, func(i int) error { return syscall.Stat(m.Path(name(order[i])), new(syscall.Stat_t)) })
			wantAtMost(t, "requests", m.Proxy.Counts().Total(), count/100)
		})
	}
}

func TestGrowthFromWalkingDirectories(t *testing.T) {
	testrun.Slow(t)
	count := sized(4000, 50_000)
	m := mountSynthetic(t, 2*count, func(i int) string { return fmt.Sprintf("%03d/%02d/%d", i/200, i/2%100, i%2) })
	wantEqual(t, "files", m.Sh(`find . -type f -size 16c | wc -l`), fmt.Sprintln(2*count))
	t.Logf("%d inodes, requests %v", m.Status().Inodes, m.Proxy.Counts().Requests)
	wantAtMost(t, "requests", m.Proxy.Counts().Total(), count+count/10)
	wantMemory(t, m.Supervisor, growthBudget+keeperMemory)
}

func TestGrowthFromCreatingSmallFiles(t *testing.T) {
	testrun.Slow(t)
	count := sized(3000, 100_000)
	m := mountSynthetic(t, 0, nil, sized("--cache-size-mb=4", "--cache-size-mb=10240"))
	// Azurite would take most of an hour over so many blobs, so the proxy takes them.
	puts := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Put}, Do: func(w http.ResponseWriter, r *testbed.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Etag", `"0x1"`)
		w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusCreated)
	}})
	files := inQuarters(m, count, func(i int) error { return os.WriteFile(m.Path(fmt.Sprint(i)), []byte("small"), 0o644) })
	wantEqual(t, "uploads", puts.Hits(), count)
	wantAtMost(t, "cache files, in which small blobs are packed", files, int64(20+count/100))
}

func TestIdleMountSendsNothing(t *testing.T) {
	m := mountWith(t, map[string]string{"d/file": "text"}, shortTimeout)
	m.Sh(`ls -lR; cat d/file; echo text >new`)
	held := m.Open("d/file", os.O_RDWR)
	eventually(t, patience, "requests to end", func() bool { return m.Proxy.InFlight() == 0 })
	m.Proxy.Reset()
	time.Sleep(sized(5*time.Second, 3*time.Minute))
	m.Supervisor.Status()
	wantEqual(t, "requests", m.Proxy.Counts().Requests, map[testbed.Kind]int{})
	held.Close()
}
