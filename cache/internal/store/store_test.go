package store

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/span"
)

const mib = 1 << 20

// rig is a store with a limit, in a folder that outlasts it.
type rig struct {
	*Store
	t       testing.TB
	drafts  *folder.Folder
	limit   int64
	reports chan error
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRig(t testing.TB, limit int64) *rig {
	root := t.TempDir()
	dir := folder.New(root, "private", "clean", false)
	r := &rig{t: t, limit: limit, drafts: folder.New(root, "private", "drafts", false), reports: make(chan error, 1)}
	must(t, errors.Join(dir.Make(), r.drafts.Make()))
	r.open(dir)
	t.Cleanup(func() { r.Close(); dir.Close(); r.drafts.Close() })
	return r
}

func (r *rig) open(dir *folder.Folder) {
	r.Store = Open(dir, Options{
		Room: func(bytes, _ int64) bool { return r.EvictTo(r.limit - bytes) },
		Report: func(err error) {
			select {
			case r.reports <- err:
			default:
			}
		},
	})
}

func (r *rig) restart() {
	r.Close()
	r.open(r.dir)
}

// kill loses the changes that the index has not committed. meanwhile may damage the files.
func (r *rig) kill(meanwhile func()) {
	r.flush()
	r.index.Abandon()
	meanwhile()
	r.open(r.dir)
}

func (r *rig) flush() { must(r.t, r.Flush(r.t.Context())) }

func (r *rig) files() []string {
	paths, _ := filepath.Glob(filepath.Join(r.dir.Path(), "*"))
	return paths
}

func (r *rig) onDisk() (total int64) {
	for _, path := range r.files() {
		if info, err := os.Stat(path); err == nil {
			total += info.Size()
		}
	}
	return total
}

// blob is a version and its bytes.
type blob struct {
	File
	data []byte
}

func newBlob(name, etag string, size int) blob {
	var seed [32]byte
	copy(seed[:], etag+name)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(data)
	return blob{NewFile(name, etag, int64(size)), data}
}

func (b blob) block(i uint32) []byte { return b.data[int64(i)*BlockSize:][:b.BlockLen(i)] }

func (r *rig) queue(b blob, hold *Hold) {
	for i := range b.Blocks() {
		r.Put(Block{File: b.File, Index: i, Data: b.block(i), Hold: hold, Done: func(error) {}})
	}
}

func (r *rig) put(blobs ...blob) {
	for _, b := range blobs {
		r.queue(b, nil)
	}
	r.flush()
}

func (r *rig) give(b blob, s span.Span) {
	must(r.t, os.WriteFile(filepath.Join(r.drafts.Path(), "adoption"), b.data[s.Start:s.End], 0o600))
	r.Adopt(Source{Folder: r.drafts, Name: "adoption", File: b.File, Span: s, Sum: crc32.Checksum(b.data[s.Start:s.End], castagnoli)})
}

// read returns how many of a blob's bytes the store gives. It fails the test for a wrong one.
func (r *rig) read(b blob) (got int64) {
	r.t.Helper()
	must(r.t, r.Settle(r.t.Context(), b.File))
	for i, l := range r.Locate(b.File, 0, int(b.Blocks())) {
		want := b.block(uint32(i))
		buffer := make([]byte, len(want))
		if !l.Found() || r.Read(b.File, uint32(i), []Location{l}, [][]byte{buffer}) == 0 {
			continue
		}
		if !bytes.Equal(buffer, want) {
			r.t.Fatalf("block %d of %q has the wrong bytes", i, b.Name)
		}
		got += int64(len(want))
	}
	return got
}

func (r *rig) want(b blob, bytes int64) {
	r.t.Helper()
	if got := r.read(b); got != bytes {
		r.t.Fatalf("the store has %d bytes of %q, want %d", got, b.Name, bytes)
	}
}

func (r *rig) scan(name string, bytes int) {
	for i := range bytes / (mib / 2) {
		r.put(newBlob(fmt.Sprint(name, i), "1", mib/2))
	}
}

func (r *rig) pin(path Path, blobs ...blob) {
	hold := r.Hold()
	defer hold.Release()
	for _, b := range blobs {
		hold.Add(b.File)
		r.queue(b, hold)
	}
	r.flush()
	must(r.t, hold.Pin(r.t.Context(), path))
}

func TestPinnedFileOutlastsAKillJustAfterItWasCopiedForward(t *testing.T) {
	r := newRig(t, 64*mib)
	pinned, other := newBlob("pinned", "1", 1000), newBlob("other", "1", 50_000)
	r.put(other, pinned)
	r.pin("pinned", pinned)
	r.EvictTo(0)
	r.want(other, 0)
	r.kill(func() {})
	r.want(pinned, pinned.Size)
}

func TestSmallFilesShareFewSegmentsAndOutlastARestart(t *testing.T) {
	r := newRig(t, 64*mib)
	var blobs []blob
	for i := range 3000 {
		blobs = append(blobs, newBlob(fmt.Sprint("small/", i), "1", 1+i))
	}
	r.put(blobs...)
	r.restart()
	for _, b := range blobs {
		r.want(b, b.Size)
	}
	if n := len(r.files()); n > 30 {
		t.Errorf("3000 blobs take %d files", n)
	}
	if r.Size() != r.onDisk() {
		t.Errorf("the store counts %d bytes, and has %d", r.Size(), r.onDisk())
	}
}

func TestScanEvictsNothingThatWasUsedAgainOrPinned(t *testing.T) {
	r := newRig(t, 8*mib)
	read, opened, large := newBlob("read", "1", 300_000), newBlob("opened", "1", 1000), newBlob("large", "1", 9*BlockSize)
	pinned, cold := newBlob("set/pinned", "1", 2*mib), newBlob("cold", "1", 200_000)
	r.put(read, cold, opened, large)
	r.pin("set", pinned)
	r.restart()
	r.Use(r.Locate(read.File, 0, int(read.Blocks())))
	r.Touch(opened.File)
	r.Touch(large.File)
	r.scan("scan", 18*mib)
	for _, b := range []blob{read, opened, large, pinned} {
		r.want(b, b.Size)
	}
	r.want(cold, 0)
	if r.onDisk() > 8*mib+minSegment {
		t.Errorf("%d bytes are on disk", r.onDisk())
	}

	r.scan("longer", 40*mib)
	r.want(read, 0)
	r.want(pinned, pinned.Size)
	must(t, r.Unpin(t.Context(), "set"))
	r.scan("last", 40*mib)
	r.want(pinned, 0)
}

func TestPinnedFilesGiveWayOnlyWhenForced(t *testing.T) {
	r := newRig(t, 8*mib)
	b := newBlob("f", "1", 3*mib)
	r.pin("f", b)
	if r.EvictTo(mib) {
		t.Error("EvictTo claims to have made room")
	}
	r.want(b, b.Size)
	if !r.EvictAllTo(mib) || r.read(b) > mib || !r.Find(b.File).Pinned {
		t.Errorf("after EvictAllTo the store has %d bytes, and %+v", r.Size(), r.Find(b.File))
	}
}

func TestPinningAgainReleasesReplacedVersions(t *testing.T) {
	r := newRig(t, 8*mib)
	old, now, beside := newBlob("d/f", "1", 1000), newBlob("d/f", "2", 2000), newBlob("d2/f", "1", 10)
	r.pin("d", old)
	r.pin("d2", beside)
	r.pin("d", now)
	if r.Find(old.File).Pinned || r.Pinned() != now.Cost()+beside.Cost() {
		t.Errorf("%d bytes are pinned, and the old version is %+v", r.Pinned(), r.Find(old.File))
	}
}

func TestDropFreesRoomAndSparesPinsAndNeighbours(t *testing.T) {
	r := newRig(t, 64*mib)
	large, small, beside, pinned := newBlob("d/large", "1", 6*mib), newBlob("d/small", "1", 10), newBlob("d-e", "1", 10), newBlob("d/pinned", "1", 10)
	r.pin("d/pinned", pinned)
	r.put(large, small, beside)
	must(t, r.Drop(t.Context(), "d"))
	r.want(large, 0)
	r.want(small, 0)
	r.want(beside, 10)
	r.want(pinned, 10)
	if r.onDisk() > mib {
		t.Errorf("%d bytes are still on disk", r.onDisk())
	}
}

func TestCarryKeepsUnchangedBlocksAndOnlyItsOwnProof(t *testing.T) {
	for _, queued := range []bool{false, true} {
		r := newRig(t, 64*mib)
		from := newBlob("old", "1", 4*BlockSize+10)
		for i := range from.Blocks() {
			r.Put(Block{File: from.File, Index: i, Data: from.block(i), Credential: []string{"ours", "theirs"}[i%2], Done: func(error) {}})
		}
		if !queued {
			r.flush()
		}
		renamed := blob{NewFile("new", "2", from.Size), from.data}
		r.Carry(from.File, renamed.File, from.Size, nil, "ours")
		r.want(renamed, from.Size)
		r.want(from, 0)
		if !r.Allows(renamed.File, "ours") || r.Allows(renamed.File, "theirs") {
			t.Error("the wrong proofs were carried")
		}

		grown := blob{NewFile("new", "3", from.Size+5), append(bytes.Clone(from.data), "grown"...)}
		grown.data[BlockSize+1]++
		r.Carry(renamed.File, grown.File, from.Size, span.Set{{Start: BlockSize + 1, End: BlockSize + 2}}, "ours")
		r.want(grown, 3*BlockSize)
	}
}

func TestAdoptedFileGivesItsWholeBlocksUnlessItIsDamaged(t *testing.T) {
	r := newRig(t, 64*mib)
	b := newBlob("f", "1", 20*BlockSize+7)
	r.give(b, span.Span{Start: 100, End: 12*BlockSize + 5})
	r.want(b, 11*BlockSize)
	r.give(b, span.Span{Start: 19 * BlockSize, End: b.Size})
	r.restart()
	r.want(b, 12*BlockSize+7)

	other := newBlob("g", "1", 100)
	must(t, os.WriteFile(filepath.Join(r.drafts.Path(), "adoption"), make([]byte, 100), 0o600))
	r.Adopt(Source{Folder: r.drafts, Name: "adoption", File: other.File, Span: span.Span{End: 100}, Sum: crc32.Checksum(other.data, castagnoli)})
	r.want(other, 0)
}

func TestAdoptedFileWithSumsIsCheckedOnlyWhenItIsRead(t *testing.T) {
	r := newRig(t, 64*mib)
	b := newBlob("f", "1", 32*BlockSize+7)
	s := span.Span{Start: 16 * BlockSize, End: b.Size}
	var sums BlockSums
	for piece := range slices.Chunk(b.data[s.Start:], 100_000) {
		sums.Add(piece)
	}
	damaged := slices.Clone(b.data[s.Start:])
	damaged[3*BlockSize]++
	must(t, os.WriteFile(filepath.Join(r.drafts.Path(), "adoption"), damaged, 0o600))
	r.Adopt(Source{Folder: r.drafts, Name: "adoption", File: b.File, Span: s, Blocks: sums})
	r.flush()
	if cached := r.Find(b.File).Cached; cached != s.Len() {
		t.Errorf("the store took %d of %d bytes", cached, s.Len())
	}
	r.want(b, s.Len()-BlockSize)
}

func TestProofsLastAndNameNoCredential(t *testing.T) {
	r := newRig(t, 8*mib)
	a, b := newBlob("a", "1", 10), newBlob("b", "1", 10)
	r.put(a, b)
	r.Allow(a.File, "secret one")
	r.AllowAll("secret two", true)
	r.restart()
	if !r.Allows(a.File, "secret one") || r.Allows(b.File, "secret one") || r.AllowsAll("secret one") || !r.AllowsAll("secret two") {
		t.Error("the proofs are wrong after a restart")
	}
	if stored, _ := os.ReadFile(filepath.Join(r.dir.Path(), indexName)); bytes.Contains(stored, []byte("secret")) {
		t.Error("the index holds a credential")
	}
	if r.AllowAll("secret two", false); r.AllowsAll("secret two") {
		t.Error("a withdrawn proof still holds")
	}
}

func TestStoreGoesOnAfterItsFolderIsRemoved(t *testing.T) {
	r := newRig(t, 8*mib)
	a, b := newBlob("a", "1", mib), newBlob("b", "1", mib)
	r.put(a)
	must(t, r.Sync())
	must(t, os.RemoveAll(r.dir.Path()))
	r.want(a, 0)
	r.put(b)
	r.restart()
	r.want(b, b.Size)
	if err := <-r.reports; !strings.Contains(err.Error(), "lost") {
		t.Errorf("the report was %v", err)
	}
}

func TestRecordsAreOrderedAndLast(t *testing.T) {
	r := newRig(t, 8*mib)
	for i := range 5000 {
		must(t, r.Records(8*mib).Put(fmt.Sprintf("%d/%04d", i%2, i), []byte{byte(i)}))
	}
	r.Records(8 * mib).DeletePrefix("0/")
	r.restart()
	records := r.Records(8 * mib)
	records.Delete("1/0003")
	must(t, records.Put("1/0002", nil))
	var keys []string
	records.Scan("", "1/0002", func(key string, _ []byte) bool { keys = append(keys, key); return true })
	if len(keys) != 2499 || keys[0] != "1/0002" || keys[1] != "1/0005" || records.Get("0/0000") != nil || records.Get("1/0007")[0] != 7 {
		t.Errorf("%d keys, from %v", len(keys), keys[:2])
	}
	if err := r.Records(1).Put("more", nil); !errors.Is(err, ErrNoRoom) {
		t.Errorf("a full index gave %v", err)
	}
}
