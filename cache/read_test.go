package cache

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"blobfused/azure"
	"blobfused/internal/origin"
	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

const mib = 1 << 20

// readBed is one container's cache in front of an origin.
type readBed struct {
	t      *testing.T
	origin *origin.Origin
	url    string
	state  string
	place  Place
	cache  *Container
	views  []*View
	files  map[string]origin.File

	// intercept sees each request first, and returns true if it has answered.
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
	faults    atomic.Int64 // that the cache has reported
}

var accountKey = azure.Credential{Kind: "key", Key: testbed.DevAccount.Key}

// containerSAS may read every blob or none. delegatedSAS may differ by blob.
func containerSAS(signature string) azure.Credential {
	return azure.Credential{Kind: "sas", SAS: "sv=2021-08-06&sr=c&sp=rl&sig=" + signature}
}

func delegatedSAS(signature string) azure.Credential {
	return containerSAS(signature + "&skoid=user")
}

func newReadBed(t *testing.T, limit int64, files ...origin.File) *readBed {
	o, err := origin.Start()
	must(t, err)
	t.Cleanup(o.Close)
	b := &readBed{t: t, origin: o, state: t.TempDir(), files: map[string]origin.File{}}
	b.add(files...)
	endpoint, err := url.Parse(o.Endpoint())
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: endpoint.Scheme, Host: endpoint.Host})
	proxy.Transport, proxy.ErrorLog = o.Transport(), slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept := b.intercept.Load(); intercept == nil || !(*intercept)(w, r) {
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	b.url = server.URL + endpoint.Path
	b.place = Place{Endpoint: b.url, Container: "c", Root: t.TempDir(), Limit: limit}
	b.open()
	t.Cleanup(b.close)
	return b
}

func (b *readBed) add(files ...origin.File) {
	b.origin.Add("c", files...)
	for _, f := range files {
		b.files[f.Name] = f
	}
}

func (b *readBed) open() {
	var err error
	b.cache, err = NewDisk(b.state, "run", slog.New(slog.DiscardHandler)).Open(b.place, false)
	must(b.t, err)
}

func (b *readBed) close() {
	for _, v := range b.views {
		v.Close()
	}
	b.views = nil
	b.cache.Close()
}

// restart leaves only what is on the disk.
func (b *readBed) restart() {
	b.close()
	b.open()
}

func (b *readBed) mount(credential azure.Credential) *View {
	client, err := azure.NewPool().Client(azure.Options{Endpoint: b.url, Account: testbed.DevAccount.Name, Container: "c", Credential: credential})
	must(b.t, err)
	v := b.cache.View(client, fmt.Sprint("mount", len(b.views)), Scope{}, func(error) { b.faults.Add(1) })
	b.views = append(b.views, v)
	return v
}

// blob describes a file as a listing would, at no cost to the counts.
func (b *readBed) blob(name string) *azure.Blob {
	store, err := b.origin.Store("c")
	must(b.t, err)
	object, err := store.Stat(b.t.Context(), name)
	must(b.t, err)
	return &azure.Blob{Name: name, ETag: object.ETag, Size: b.files[name].Size}
}

func (b *readBed) blobs(files []origin.File) (all []*azure.Blob) {
	for _, f := range files {
		all = append(all, b.blob(f.Name))
	}
	return all
}

func listing(blobs ...*azure.Blob) iter.Seq2[*azure.Blob, error] {
	return func(yield func(*azure.Blob, error) bool) {
		for _, b := range blobs {
			if !yield(b, nil) {
				return
			}
		}
	}
}

// refuse answers 403 to the requests that carry a signature.
func (b *readBed) refuse(signature string) {
	intercept := func(w http.ResponseWriter, r *http.Request) bool {
		refused := r.URL.Query().Get("sig") == signature
		if refused {
			testbed.WriteError(w, http.StatusForbidden, "AuthorizationPermissionMismatch")
		}
		return refused
	}
	b.intercept.Store(&intercept)
}

// read reads a range in the kernel's steps, and checks the bytes.
func (b *readBed) read(r *Reader, off, n int64) error {
	f, buffer := b.files[r.blob.Name], make([]byte, min(n, mib/2))
	for end := min(off+n, f.Size); off < end; {
		got, err := r.ReadAt(b.t.Context(), buffer[:min(int64(len(buffer)), end-off)], off)
		if err != nil {
			return err
		}
		if got == 0 || !f.Matches(buffer[:got], off) {
			return fmt.Errorf("%s has %d wrong bytes at %d", f.Name, got, off)
		}
		off += int64(got)
	}
	return nil
}

func (b *readBed) readAll(v *View, blob *azure.Blob) error {
	return b.read(v.Reader(blob), 0, blob.Size)
}

// spend returns the traffic of work, with the guesses that outlast it.
func (b *readBed) spend(work func()) testbed.Counts {
	b.origin.Reset()
	work()
	for _, v := range b.views {
		v.tasks.Wait()
		must(b.t, v.Flush(b.t.Context()))
	}
	return b.origin.Counts()
}

func (b *readBed) wantCost(what string, gets, stats int, work func()) {
	b.t.Helper()
	if got := b.spend(work); got.Total(testbed.Get) != gets || got.Total(testbed.Stat) != stats {
		b.t.Errorf("%s cost %v, want %d GETs and %d HEADs", what, got.Requests, gets, stats)
	}
}

func wantError(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s gave %v, want %v", what, err, want)
	}
}

func folderOf(name string, count int, size int64) []origin.File {
	files := make([]origin.File, count)
	for i := range files {
		files[i] = origin.NewFile(fmt.Sprintf("%s/%04d", name, i), size)
	}
	return files
}

func TestMountsThatReadAtOnceDownloadEachByteOnce(t *testing.T) {
	b := newReadBed(t, 64*mib, origin.NewFile("f", 12*mib+7))
	blob := b.blob("f")
	got := b.spend(func() {
		var readers sync.WaitGroup
		for _, v := range []*View{b.mount(accountKey), b.mount(accountKey), b.mount(accountKey)} {
			readers.Go(func() {
				if err := b.readAll(v, blob); err != nil {
					t.Error(err)
				}
			})
		}
		readers.Wait()
	})
	if got.Down != blob.Size {
		t.Errorf("downloaded %d bytes of %d", got.Down, blob.Size)
	}
	b.restart()
	b.wantCost("a read after a restart", 0, 0, func() { must(t, b.readAll(b.mount(accountKey), blob)) })
	if u := b.cache.Usage(); u.Hits != blob.Size || u.Misses != 0 {
		t.Errorf("%d bytes hit and %d missed", u.Hits, u.Misses)
	}
}

func TestMountKnowsTheLinkFromAnotherMountsDownloads(t *testing.T) {
	b := newReadBed(t, 64*mib, origin.NewFile("f", 12*mib))
	leader, follower := b.mount(accountKey), b.mount(accountKey)
	must(t, b.readAll(leader, b.blob("f")))
	if follower.link().Rate == 0 {
		t.Error("a mount that has downloaded nothing does not know the link's rate")
	}
}

func TestRandomReadsThroughASmallCacheGiveTheRightBytes(t *testing.T) {
	const limit = 2 * mib
	files := []origin.File{origin.NewFile("a", 5*mib+1), origin.NewFile("b", mib), origin.NewFile("c", 100)}
	b := newReadBed(t, limit, files...)
	v, seed := b.mount(accountKey), testrun.Seed(t)
	var all []*Reader
	for _, blob := range b.blobs(files) {
		all = append(all, v.Reader(blob))
	}
	b.spend(func() {
		var readers sync.WaitGroup
		for n := range uint64(4) {
			readers.Go(func() {
				random := rand.New(rand.NewPCG(seed, n))
				for range 100 {
					r := all[random.IntN(len(all))]
					err := b.read(r, random.Int64N(r.blob.Size), 1+random.Int64N(1<<random.IntN(21)))
					if err == nil && random.IntN(8) == 0 {
						err = v.Evict(t.Context(), r.blob.Name)
					}
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
		readers.Wait()
	})
	if used := b.cache.Usage().Used; used > limit {
		t.Errorf("the cache holds %d bytes", used)
	}
}

func TestShuffledReadsFetchTheWholeBlobOnlyIfItFits(t *testing.T) {
	const size = 16 * mib
	for limit, whole := range map[int64]bool{4 * size: true, size: false} {
		b := newReadBed(t, limit, origin.NewFile("f", size))
		r := b.mount(accountKey).Reader(b.blob("f"))
		got := b.spend(func() {
			for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(128)[:40] {
				must(t, b.read(r, int64(i)*size/128, 100))
			}
		})
		if (got.Down == size) != whole || r.Cached() != whole {
			t.Errorf("with a cache of %d bytes, %d were downloaded", limit, got.Down)
		}
	}
}

func TestReplacedBlobGivesItsCachedBytesAndNoOthers(t *testing.T) {
	old := origin.NewFile("f", 8*mib)
	b := newReadBed(t, 64*mib, old)
	blob := b.blob("f")
	b.spend(func() { must(t, b.read(b.mount(accountKey).Reader(blob), 0, 100)) })
	b.restart()
	r := b.mount(accountKey).Reader(blob)
	b.wantCost("confirming a partly cached blob", 0, 1, func() { must(t, r.Confirm(t.Context())) })

	b.origin.Add("c", origin.File{Name: "f", Size: old.Size, Phase: old.Phase + 1})
	wantError(t, "confirming", r.Confirm(t.Context()), azure.ErrChanged)
	must(t, b.read(r, 0, 100))
	wantError(t, "an uncached range", b.read(r, 4*mib, 100), azure.ErrChanged)
}

func TestConfirmingAnUncachedBlobCostsOnlyItsFirstRead(t *testing.T) {
	b := newReadBed(t, 64*mib, origin.NewFile("f", 5000))
	r := b.mount(accountKey).Reader(b.blob("f"))
	b.wantCost("an open and a read", 1, 0, func() {
		must(t, r.Confirm(t.Context()))
		must(t, b.read(r, 0, 5000))
	})
}

func TestDamagedBlocksAreDownloadedAgain(t *testing.T) {
	b := newReadBed(t, 64*mib, origin.NewFile("f", 3*mib))
	blob := b.blob("f")
	b.spend(func() { must(t, b.readAll(b.mount(accountKey), blob)) })
	segments, err := filepath.Glob(filepath.Join(b.cache.clean.Path(), "0*"))
	must(t, err)
	b.restart()
	for _, path := range segments {
		data, err := os.ReadFile(path)
		must(t, err)
		for i := 0; i < len(data); i += 64 << 10 {
			data[i]++
		}
		must(t, os.WriteFile(path, data, 0o600))
	}
	if got := b.spend(func() { must(t, b.readAll(b.mount(accountKey), blob)) }); got.Down != blob.Size || b.faults.Load() == 0 {
		t.Errorf("%d bytes were downloaded again, and %d faults reported", got.Down, b.faults.Load())
	}
}

func TestCachedBytesNeedOneProofOrOneForEachBlob(t *testing.T) {
	files := folderOf("dir", 5, 1000)
	b := newReadBed(t, 64*mib, files...)
	blobs := b.blobs(files)
	readWith := func(c azure.Credential) func() {
		return func() {
			v := b.mount(c)
			for _, blob := range blobs {
				must(t, b.readAll(v, blob))
			}
		}
	}
	b.wantCost("the first reader", 5, 0, readWith(accountKey))
	b.wantCost("a container's SAS", 0, 1, readWith(containerSAS("one")))
	b.wantCost("a user's SAS", 0, 5, readWith(delegatedSAS("two")))

	b.restart()
	b.wantCost("the container's SAS again", 0, 0, readWith(containerSAS("one")))
	b.wantCost("the user's SAS again", 0, 0, readWith(delegatedSAS("two")))
	b.refuse("three")
	for _, c := range []azure.Credential{containerSAS("three"), delegatedSAS("three")} {
		r := b.mount(c).Reader(blobs[0])
		wantError(t, "a read with no right", b.read(r, 0, 1000), azure.ErrDenied)
		wantError(t, "warming with no right", r.Warm(t.Context(), func(int64) {}), azure.ErrDenied)
		if r.Cached() {
			t.Error("the blob counts as cached for a mount that may not read it")
		}
	}
}

func TestRefusalWithdrawsTheProofForAContainer(t *testing.T) {
	files := folderOf("dir", 2, 1000)
	b := newReadBed(t, 64*mib, files...)
	blobs, v := b.blobs(files), b.mount(containerSAS("revoked"))
	b.spend(func() { must(t, b.readAll(v, blobs[0])) })
	b.refuse("revoked")
	wantError(t, "an uncached blob", b.readAll(v, blobs[1]), azure.ErrDenied)
	b.restart()
	wantError(t, "a cached blob", b.readAll(b.mount(containerSAS("revoked")), blobs[0]), azure.ErrDenied)
}

func TestAnotherMountsDownloadNeitherFailsNorStallsARead(t *testing.T) {
	for name, refused := range map[string]bool{"refused": true, "stalled": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newReadBed(t, 64*mib, origin.NewFile("f", 1000))
			blob, arrived := b.blob("f"), make(chan struct{}, 8)
			intercept := func(w http.ResponseWriter, r *http.Request) bool {
				if r.URL.Query().Get("sig") != "bad" {
					return false
				}
				if arrived <- struct{}{}; refused {
					time.Sleep(200 * time.Millisecond)
					testbed.WriteError(w, http.StatusForbidden, "AuthorizationPermissionMismatch")
				} else {
					<-r.Context().Done()
				}
				return true
			}
			b.intercept.Store(&intercept)
			b.mount(containerSAS("bad")).Reader(blob).Prefetch()
			<-arrived
			must(t, b.readAll(b.mount(accountKey), blob))
		})
	}
}

func TestCallerThatLeavesDoesNotWasteItsDownload(t *testing.T) {
	b := newReadBed(t, 64*mib, origin.NewFile("f", 1000))
	r := b.mount(accountKey).Reader(b.blob("f"))
	b.origin.SetLink(testbed.Link{Latency: 50 * time.Millisecond})
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	b.wantCost("two reads", 1, 0, func() {
		_, err := r.ReadAt(gone, make([]byte, 10), 0)
		wantError(t, "the first read", err, context.Canceled)
		must(t, b.read(r, 0, 1000))
	})
}

func TestMountStopsGuessingWhileFilesComeFromTheCache(t *testing.T) {
	files := folderOf("dir", 2, 1000)
	b := newReadBed(t, 64*mib, files...)
	v, blobs := b.mount(accountKey), b.blobs(files)
	must(t, b.readAll(v, blobs[0]))
	for i := range quietAfter + 1 {
		if got := v.CountFile(); got != (i < quietAfter) {
			t.Fatalf("after %d cached files, it says %v", i, got)
		}
		must(t, b.readAll(v, blobs[0]))
	}
	if must(t, b.readAll(v, blobs[1])); !v.CountFile() {
		t.Error("a download did not start the guessing again")
	}
}

func TestWalkThroughAFolderFetchesItsNextFiles(t *testing.T) {
	files := folderOf("dir", 40, 1000)
	b := newReadBed(t, 64*mib, files...)
	blobs := b.blobs(files)
	walk := func(v *View, n int) func() {
		return func() {
			for i, blob := range blobs[:n] {
				page := Page{ID: "dir", Len: len(blobs), Size: func(i int) int64 { return blobs[i].Size }}
				v.PrefetchAfter(page, i, func(i int) *azure.Blob { return blobs[i] })
				must(t, b.readAll(v, blob))
			}
		}
	}
	b.wantCost("two files", 2, 0, walk(b.mount(accountKey), 2))
	b.wantCost("three files, and eight ahead", 9, 0, walk(b.mount(accountKey), 3))
	b.wantCost("the same, for a mount that must prove each", 0, 11, walk(b.mount(delegatedSAS("user")), 3))
}

func TestWarmStoresAllOrRefusesBeforeAnyDownload(t *testing.T) {
	files := append(folderOf("dir", 20, 3000), origin.NewFile("big", 5*mib), origin.NewFile("empty", 0), origin.NewFile("huge", 16*mib))
	b := newReadBed(t, 16*mib, files...)
	blobs, v := b.blobs(files), b.mount(accountKey)
	var count, size atomic.Int64
	progress := func(files, bytes int64) { count.Add(files); size.Add(bytes) }
	b.wantCost("a set that is too large", 0, 0, func() {
		wantError(t, "warming", v.Warm(t.Context(), listing(blobs...), progress), ErrNoSpace)
	})
	blobs = blobs[:len(blobs)-1]
	must(t, v.Warm(t.Context(), listing(blobs...), progress))
	if count.Load() != 22 || size.Load() != 20*3000+5*mib {
		t.Errorf("the progress came to %d files and %d bytes", count.Load(), size.Load())
	}
	b.restart()
	v = b.mount(accountKey)
	b.wantCost("warming again, and reading", 0, 0, func() {
		must(t, v.Warm(t.Context(), listing(blobs...), progress))
		for _, blob := range blobs {
			must(t, b.readAll(v, blob))
		}
	})
}

func TestPinnedBlobStaysUntilItIsUnpinned(t *testing.T) {
	scan := folderOf("scan", 16, mib)
	b := newReadBed(t, 8*mib, append(scan, origin.NewFile("pinned", 2*mib))...)
	pinned := b.blob("pinned")
	must(t, b.mount(accountKey).Pin(t.Context(), []string{"pinned"}, listing(pinned), func(_, _ int64) {}))
	b.restart()
	v := b.mount(accountKey)
	for _, blob := range b.blobs(scan) {
		b.spend(func() { must(t, b.readAll(v, blob)) })
	}
	must(t, v.Evict(t.Context(), ""))
	if cached, isPinned := v.Reader(pinned).Holding(); cached != pinned.Size || !isPinned {
		t.Fatalf("%d bytes are left, and pinned is %v", cached, isPinned)
	}
	must(t, v.Unpin(t.Context(), "pinned"))
	must(t, v.Evict(t.Context(), "pinned"))
	if cached, isPinned := v.Reader(pinned).Holding(); cached != 0 || isPinned {
		t.Errorf("%d bytes are left, and pinned is %v", cached, isPinned)
	}
}

func TestCarriedBytesAreNotDownloadedUnderTheirNewName(t *testing.T) {
	from := origin.NewFile("from", 2*mib+5)
	b := newReadBed(t, 64*mib, from, origin.File{Name: "to", Size: from.Size, Phase: from.Phase})
	v := b.mount(accountKey)
	b.spend(func() { must(t, b.readAll(v, b.blob("from"))) })
	v.Carry(b.blob("from"), b.blob("to"))
	b.wantCost("the renamed blob", 0, 0, func() { must(t, b.readAll(v, b.blob("to"))) })
}
