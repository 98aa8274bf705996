package tree

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"blobfused/azure"
	"blobfused/internal/testrun"
)

func TestEveryReadingOfADirectoryListsIt(t *testing.T) {
	r := newRig(t, defaults())
	r.Created("d/", r.tick())
	r.put("d/a")
	r.wantList("d/", "d/a")
	r.put("d/b")
	r.wantList("d/", "d/a", "d/b")
	r.wantRequests(2, 0)
}

func TestOldListingServesInAnOutageOnlyIfWhole(t *testing.T) {
	o := defaults()
	o.KeepListings = true
	r := newRig(t, o, "d/a", "d/b")
	r.pageSize = 1
	c := r.List("d/")
	r.page(c)
	if r.ListAsLastSeen("d/") != nil {
		t.Error("half a listing is offered")
	}
	r.read(c)
	r.pass(time.Hour)
	if got := r.read(r.ListAsLastSeen("d/")); !slices.Equal(got, []string{"d/a", "d/b"}) {
		t.Errorf("got %q", got)
	}
	r.wantRequests(2, 0)
}

func TestResumingAtAnyPageReturnsEachNameOnce(t *testing.T) {
	want := []string{"A b", "A-B", "A/", "B!", "B/", "C/", "z"}
	for size := 1; size < 5; size++ {
		r := newRig(t, defaults(), "A=dir", "A b", "A-B", "A/x", "B", "B!", "B/z", "C=dir", "z")
		r.pageSize = size
		c := r.List("")
		got, more := r.page(c)
		for more {
			c = r.Resume("", c.Position())
			var page []string
			page, more = r.page(c)
			got = append(got, page...)
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Errorf("pages of %d: got %q", size, got)
		}
	}
}

// walk reads a tree as find does, taking some time for each directory.
func (r *rig) walk(prefix string, pause time.Duration) (files []string) {
	r.pass(pause)
	for _, name := range r.read(r.List(prefix)) {
		if strings.HasSuffix(name, "/") {
			files = append(files, r.walk(name, pause)...)
		} else {
			files = append(files, name)
		}
	}
	return files
}

func square(n int) (files []string) {
	for i := range n * n {
		files = append(files, fmt.Sprintf("t/%02d/%02d/f", i/n, i%n))
	}
	return files
}

func TestWalkCostsAFewListingsAtAnyPace(t *testing.T) {
	files := square(10)
	// A walker that takes 3.3 s needs the sweep once for each second.
	for pause, most := range map[time.Duration]int{0: 3, 30 * time.Millisecond: 6, 600 * time.Millisecond: 113} {
		r := newRig(t, defaults(), files...)
		for range 2 {
			if got := r.walk("t/", pause); !slices.Equal(got, files) || r.lists > most {
				t.Errorf("at %v a directory: %d files by %d lists", pause, len(got), r.lists)
			}
			r.lists = 0
		}
	}
}

func TestListingFetchedAheadServesOnceAndForASecond(t *testing.T) {
	r := newRig(t, defaults(), square(3)...)
	for _, prefix := range []string{"t/", "t/00/", "t/00/00/"} {
		r.read(r.List(prefix))
	}
	r.put("t/00/01/new", "t/00/02/new", "t/00/new")
	r.wantList("t/00/01/", "t/00/01/f")
	r.wantRequests(3, 0)
	r.wantList("t/00/01/", "t/00/01/f", "t/00/01/new")
	r.wantList("t/00/", "t/00/00/", "t/00/01/", "t/00/02/", "t/00/new")
	r.pass(time.Second)
	r.wantList("t/00/02/", "t/00/02/f", "t/00/02/new")
}

func TestWalksOfRandomTreesFindEveryFile(t *testing.T) {
	random := rand.New(rand.NewPCG(testrun.Seed(t), 1))
	for range 40 {
		files := map[string]bool{}
		for range 60 {
			path := "t/"
			for range random.IntN(5) {
				path += []string{"a/", "a-b/", "a.c/", "b/"}[random.IntN(4)]
			}
			files[path+[]string{"a!", "a0", "f"}[random.IntN(3)]] = true
		}
		want := slices.Sorted(maps.Keys(files))
		r := newRig(t, []Options{defaults(), trusting()}[random.IntN(2)], want...)
		for _, name := range want {
			if dir, _ := Split(name); random.IntN(2) == 0 {
				r.put(strings.TrimSuffix(dir, "/") + "=dir")
			}
		}
		r.pageSize = 1 + random.IntN(40)
		got := r.walk("t/", time.Duration(random.IntN(250))*time.Millisecond)
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Fatalf("pages of %d: found %q, want %q", r.pageSize, got, want)
		}
	}
}

type records map[string][]byte

func (r records) Get(key string) []byte { return r[key] }

func (r records) Put(key string, value []byte) error {
	r[key] = value
	return nil
}

func TestEntryStoreAnswersWhatMemoryHasLost(t *testing.T) {
	o, disk, names := trusting(), records{}, numbered("d/", 1000)
	o.Records = disk
	r := newRig(t, o, names...)
	r.pageSize = 100
	shuffled := slices.Clone(names)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(names), reflect.Swapper(shuffled))
	for _, name := range shuffled {
		r.wantExists(name, true)
	}
	if r.lists > 10*probesForKeptPage {
		t.Errorf("%d requests for 10 pages", r.lists)
	}
	r.lists = 0
	r.memory.pages.values.Clear()
	for _, name := range shuffled {
		if e := r.find(name, Hint{}); e.Blob == nil || e.Blob.ETag != r.blobs[name].ETag {
			t.Fatalf("%q is %+v", name, e)
		}
		r.wantExists(name+"-not", false)
	}
	r.wantList("d/", names...)
	r.wantRequests(0, 0)

	// What another mount has stored under the same key is never believed.
	r.memory.pages.values.Clear()
	for key := range disk {
		disk[key] = encodeEntries([]Entry{{Name: "d/00500", Dir: true}})
	}
	if e := r.find("d/00500", Hint{}); e.Dir || e.Blob == nil {
		t.Errorf("got %+v", e)
	}
	r.wantList("d/", names...)
}

// fill gives every field a value of its own, so that one which the entryStore leaves out shows.
func fill(v reflect.Value, n *int64) {
	*n++
	switch v.Kind() {
	case reflect.String:
		v.SetString(fmt.Sprint("text", *n))
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		fill(v.Index(0), n)
		fill(v.Index(1), n)
	case reflect.Struct:
		if v.Type() == reflect.TypeFor[time.Time]() {
			v.Set(reflect.ValueOf(time.Unix(*n, 0).UTC()))
			return
		}
		for i := range v.NumField() {
			fill(v.Field(i), n)
		}
	default:
		v.SetInt(*n)
	}
}

func TestEntryStoreKeepsEveryFieldOfABlob(t *testing.T) {
	var n int64
	var a, b azure.Blob
	fill(reflect.ValueOf(&a).Elem(), &n)
	fill(reflect.ValueOf(&b).Elem(), &n)
	want := []Entry{{Name: a.Name, Blob: &a}, {Name: b.Name, Blob: &b, Dir: true}, {Name: "bare", Dir: true}, {Name: "plain", Blob: &azure.Blob{Name: "plain"}}}
	if got := decodeEntries(nil, encodeEntries(want), time.Time{}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got[0].Blob, want[0].Blob)
	}
}

func TestLookupCopiesOnlyItsOwnEntry(t *testing.T) {
	var entries []Entry
	for i := range chunkSize {
		name := fmt.Sprintf("file%02d", i)
		entries = append(entries, Entry{Name: name, Blob: &azure.Blob{Name: name, Size: int64(i)}})
	}
	p, want := pack(page{entries: entries}), entries[chunkSize-1]
	var got Entry
	allocations := testing.AllocsPerRun(10, func() { got = p.named(want.Name) })
	if !reflect.DeepEqual(got, want) || allocations > chunkSize*3/2 {
		t.Errorf("got %+v with %v allocations; each entry that is passed over may cost one, for its name", got, allocations)
	}
}

// A name that one page held back for the next was seen at the first one's time. With
// the second's, it would win over a change that was made between the two.
func TestPackedPageKeepsTheTimeOfEachEntry(t *testing.T) {
	first, second := time.Unix(1, 0), time.Unix(2, 0)
	entries := []Entry{{Name: "a", Dir: true, At: first}, {Name: "b", Dir: true, At: second}}
	p := pack(page{outline{at: second}, entries})
	if got := []Entry{p.named("a"), p.named("b")}; !reflect.DeepEqual(got, entries) || !reflect.DeepEqual(p.unpack().entries, entries) {
		t.Errorf("looked up %+v, and unpacked %+v", got, p.unpack().entries)
	}
}

func TestMemoryHoldsAListingAtUnderAHundredBytesAName(t *testing.T) {
	names := numbered("d/", 50_000) // the rig has 5 MiB for pages
	r := newRig(t, trusting(), names...)
	r.read(r.List("d/"))
	r.lists = 0
	for i := 0; i < len(names); i += 97 {
		r.wantExists(names[i], true)
	}
	r.wantRequests(0, 0)
}
