package tree

import (
	"testing"
	"time"

	"blobfused/azure"
)

// sibling is another mount of the same container and worker.
func (r *rig) sibling(o Options) *Tree {
	o.Log = r.o.Log
	t := New(nil, r.changes, o)
	t.storage = r.storage
	return t
}

func TestSiblingsChangeShowsAtOnceAndCostsNothing(t *testing.T) {
	r := newRig(t, trusting(), "gone")
	other := r.sibling(defaults())
	r.wantList("", "gone")
	r.put("new")
	other.Record(Of(r.blobs["new"], time.Time{}))
	other.Record(Entry{Name: "gone"})
	r.wantList("", "new")
	r.wantExists("gone", false)
	if e, ok := r.Cached("new"); !ok || e.Blob != r.blobs["new"] {
		t.Errorf("got %+v, %v", e, ok)
	}
	r.wantRequests(1, 0)
}

func TestWriteInASubdirectoryMountShowsItsParents(t *testing.T) {
	r, o := newRig(t, trusting()), defaults()
	o.Root = "a/b/"
	r.wantList("")
	r.put("a/b/f")
	r.sibling(o).Record(Of(r.blobs["a/b/f"], time.Time{}))
	r.wantList("", "a/")
	r.wantExists("a/b", true)
}

func TestNewMountBelievesNothingOlderThanItself(t *testing.T) {
	r := newRig(t, defaults(), "f")
	r.Record(Entry{Name: "f"})
	if e, _, err := r.sibling(defaults()).Lookup(t.Context(), "f"); err != nil || !e.Exists() {
		t.Errorf("got %+v, %v", e, err)
	}
}

func TestForgottenChangeVoidsWhatWasLearntBeforeIt(t *testing.T) {
	r := newRig(t, trusting(), "d/gone", "d/stays")
	r.memory.maxChanges = 3
	r.wantList("d/", "d/gone", "d/stays")
	delete(r.blobs, "d/gone")
	r.InvalidatePrefix("elsewhere/")
	r.Record(Entry{Name: "d/gone"})
	for _, name := range numbered("e/", 5) {
		r.Record(Entry{Name: name})
	}
	if len(r.changes.dirs["e/"]) != 3 || len(r.changes.dirs)+len(r.changes.wiped) != 1 {
		t.Errorf("the record holds %v and %v", r.changes.dirs, r.changes.wiped)
	}
	if _, known := r.LastSeen("d/gone"); known {
		t.Error("the listing is still believed")
	}
	r.wantExists("d/gone", false)
	r.wantList("d/", "d/stays")
}

func TestDirectoryIsInhabitedUntilItsLastNameGoes(t *testing.T) {
	names := numbered("d/", 5)
	r := newRig(t, defaults(), names...)
	r.pageSize = 2
	r.wantList("d/", names...)
	for i, name := range names {
		r.Record(Entry{Name: name})
		if got, err := r.Inhabited(t.Context(), "d/"); err != nil || got != (i < 4) {
			t.Errorf("after %s: %v, %v", name, got, err)
		}
	}
	r.wantRequests(3, 0)
}

func TestNeighboursComeFromAListingInMemory(t *testing.T) {
	names := numbered("d/", 3*chunkSize+5)
	r := newRig(t, defaults(), names...)
	for i, name := range names {
		r.blobs[name].Size = int64(i)
	}
	if near := r.Neighbours(names[40]); near != nil {
		t.Errorf("before the listing: %v", near)
	}
	r.read(r.List("d/"))
	near := r.Neighbours(names[40])
	if near.First != names[0] || near.Len != len(names) || near.Index != 40 {
		t.Fatalf("got place %d of %d, from %q on", near.Index, near.Len, near.First)
	}
	for _, i := range []int{40, 41, 39, 63, 64, 100, 0, 31, 32} {
		if size, e := near.Size(i), near.Entry(i); size != int64(i) || e.Name != names[i] || e.Blob.ETag != r.blobs[e.Name].ETag {
			t.Errorf("entry %d has the size %d, and is %+v", i, size, e)
		}
	}
	r.wantRequests(1, 0)
}

func TestInodeNumberIsTheStoredOneOrAHashOfTheName(t *testing.T) {
	stored := NewInode()
	b := &azure.Blob{Props: azure.Props{Meta: azure.Metadata{}.WithInode("a", stored)}}
	if got := Inode("a", b); got != stored {
		t.Errorf("got %d, want %d", got, stored)
	}
	// Another tool's copy of the blob must not pass for the same file.
	if got := Inode("copy", b); got == stored || got != Inode("copy", nil) || got == Inode("a", nil) || got >= 1<<inoBits {
		t.Errorf("the copy has %d", got)
	}
}
