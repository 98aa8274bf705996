package test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"syscall"
	"testing"

	"blobfused/internal/testbed"
)

// numbered makes n blobs under a prefix, each holding its own name.
func numbered(prefix string, n int) map[string]string {
	blobs := map[string]string{}
	for i := range n {
		name := fmt.Sprintf("%s%04d", prefix, i)
		blobs[name] = name
	}
	return blobs
}

func TestDeepBlobIsReadableWithNoListingFirst(t *testing.T) {
	m := mountWith(t, map[string]string{"a/b/c": "text"})
	m.WantFile("a/b/c", "text")
	m.WantNoFile("a/bb")
	m.Remove("a/b/c")
	m.Remount()
	m.WantList("a", "b/")
}

func TestListingsAreRightInEveryOrderAndPaging(t *testing.T) {
	for name, paging := range map[string]testbed.Paging{
		"full pages":            {},
		"one entry a page":      {Sizes: []int{1}},
		"empty pages":           {Sizes: []int{0, 0, 2, 0, 1}},
		"hierarchical":          {Hierarchical: true},
		"hierarchical and thin": {Sizes: []int{0, 1}, Hierarchical: true},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			// "A" and "A/" are pages apart, and UTF-16 puts the emoji before the wide letter.
			b.Store.Put("A", "", "hdi_isfolder", "true", "permissions", "16832")
			b.Store.PutAll(map[string]string{
				"A b": "", "A-B": "", "A.txt": "", "A/x": "x", "A0": "", "B": "hidden", "B!": "", "B-C/y": "", "B/z": "z", "C/": "", "😀": "", "😀/in": "", "Ａ": "",
			})
			b.Proxy.Repage(paging)
			want := []string{"A/", "A b", "A-B", "A.txt", "A0", "B/", "B!", "B-C/", "C/", "Ａ", "😀/"}
			m := b.Mount()
			m.WantList(".", want...)
			wantEqual(t, "the marker's mode", m.Stat("A").Mode, syscall.S_IFDIR|0o700)
			wantEqual(t, "entries below the root", m.Sh(`find . -mindepth 1 | wc -l`), "15\n")

			m.Remount() // and now by lookups alone
			m.WantFile("A/x", "x")
			m.WantFile("B/z", "z")
			m.WantFile("😀/in", "")
			m.WantFile("A-B", "")
			m.WantNoFile("A-")
			wantEqual(t, "the marker's mode", m.Stat("A").Mode, syscall.S_IFDIR|0o700)
			wantErr(t, "rmdir", syscall.Rmdir(m.Path("B-C")), syscall.ENOTEMPTY)
			m.Rename("A", "moved")
			m.Store.WantBlob("moved/x", "x")
			wantEqual(t, "the old name", m.Store.Has("A/x") || m.Store.Has("A"), false)
		})
	}
}

func TestLongListingOfThirtyThousandTakesOneRequestAPage(t *testing.T) {
	const count = 30_000
	b := newPlainBed(t)
	b.Proxy.Synthesize(testbed.Synthetic{Prefix: "big/", Count: count, Name: func(i int) string { return fmt.Sprintf("%05d", i) }})
	m := b.Mount("--subdirectory=big")
	m.Proxy.Reset()
	wantEqual(t, "files of the right size", m.Sh(`ls -l | awk '$5 == 9' | wc -l`), fmt.Sprintln(count))
	wantEqual(t, "list requests", m.Proxy.Counts().Total(testbed.List), count/testbed.PageSize)
	wantAtMost(t, "requests, with one for the directory's own attributes", m.Proxy.Counts().Total(), count/testbed.PageSize+1)

	m.Remount()
	gate := testbed.NewGate()
	m.Proxy.Inject(testbed.Rule{If: laterPage, Do: gate.Hold})
	dir := m.Open(".", os.O_RDONLY)
	first, err := dir.Raw.Readdirnames(1000)
	check(t, err)
	gate.Open()
	rest, err := dir.Raw.Readdirnames(0)
	check(t, err)
	wantEqual(t, "entries before and after the second page", []int{len(first), len(rest)}, []int{1000, count - 1000})
}

func laterPage(r *testbed.Request) bool {
	return r.Kind == testbed.List && r.URL.Query().Get("marker") != ""
}

func TestListingThatLosesAPageFails(t *testing.T) {
	b := newBed(t)
	b.Store.PutAll(numbered("d/", 30))
	b.Proxy.Repage(testbed.Paging{Sizes: []int{10}})
	m := b.Mount("--subdirectory=d")
	for want, action := range map[syscall.Errno]testbed.Action{
		syscall.EACCES: testbed.Fail(http.StatusForbidden, "AuthorizationFailure"),
		syscall.EIO:    testbed.Fail(http.StatusInternalServerError, "InternalError"),
	} {
		b.Proxy.Inject(testbed.Rule{If: laterPage, Do: action})
		_, err := os.ReadDir(m.Dir)
		wantErr(t, "readdir", err, want)
		b.Proxy.Heal()
		m.WantFile("0029", "d/0029")
		wantEqual(t, "entries once it works", len(m.List(".")), 30)
		m.Remount()
	}
}

func TestChangesDuringAListingLoseNoOtherEntry(t *testing.T) {
	b := newBed(t)
	b.Store.PutAll(numbered("d/", 400))
	b.Proxy.Repage(testbed.Paging{Sizes: []int{150}})
	m := b.Mount()
	dir := m.Open("d", os.O_RDONLY)
	seen, err := dir.Raw.Readdirnames(20)
	check(t, err)
	changed := map[string]bool{}
	for i := 0; i < 400; i += 25 {
		old, added := fmt.Sprintf("%04d", i), fmt.Sprintf("%04d+", i+3)
		m.Remove("d/" + old)
		m.Write("d/"+added, "")
		changed[old], changed[added] = true, true
	}
	rest, err := dir.Raw.Readdirnames(0)
	check(t, err)
	seen = slices.DeleteFunc(append(seen, rest...), func(name string) bool { return changed[name] })
	slices.Sort(seen)
	wantEqual(t, "untouched entries", len(seen), 400-16)
	wantEqual(t, "distinct ones", len(slices.Compact(seen)), 400-16)

	// Rewinding shows the directory as it now is.
	_, err = dir.Raw.Seek(0, io.SeekStart)
	check(t, err)
	again, err := dir.Raw.Readdirnames(0)
	check(t, err)
	wantEqual(t, "after rewinding", []bool{len(again) == 400, slices.Contains(again, "0003+"), slices.Contains(again, "0375")}, []bool{true, true, false})
}

func TestRemovingWhileListingEmptiesTheDirectory(t *testing.T) {
	b := newBed(t)
	b.Store.PutAll(numbered("d/", 300))
	b.Proxy.Repage(testbed.Paging{Sizes: []int{120}})
	m := b.Mount()
	python(m.Dir, `
import os
for entry in os.scandir("d"):
    os.unlink(entry.path)
os.rmdir("d")
`).Must(t)
	wantEqual(t, "the blobs", m.Store.Names(), nil)
}

func TestSeekdirReturnsToTheSameEntry(t *testing.T) {
	b := newBed(t)
	b.Proxy.Synthesize(testbed.Synthetic{Prefix: "big/", Count: 12_000, Name: func(i int) string { return fmt.Sprintf("%05d", i) }})
	python(b.Mount("--subdirectory=big").Dir, `
import ctypes as c
libc = c.CDLL(None)
libc.opendir.restype = libc.readdir64.restype = c.c_void_p
libc.telldir.restype = c.c_long
d = c.c_void_p(libc.opendir(b"."))
def read():
    entry = libc.readdir64(d)
    return entry and c.string_at(entry + 19)
marks = []
while True:
    at, name = libc.telldir(d), read()
    if not name:
        break
    marks.append((at, name))
assert len(marks) == 12002, len(marks)
for i in (11000, 3, 5003, 12001, 0, 7000):
    libc.seekdir(d, c.c_long(marks[i][0]))
    name = read()
    assert name == marks[i][1], (i, name)
`).Must(t)
}

func TestOpenNewFileIsInItsDirectory(t *testing.T) {
	m := mountEmpty(t)
	m.Mkdir("d")
	m.Create("d/open").Write("text")
	m.WantList("d", "open")
	wantEqual(t, "the size", m.Stat("d/open").Size, 4)
	wantErr(t, "rmdir", syscall.Rmdir(m.Path("d")), syscall.ENOTEMPTY)
}

func TestRmdirChecksStorageAndNotTheCache(t *testing.T) {
	m := mountEmpty(t)
	m.Mkdir("d")
	m.WantList("d")
	m.Store.Put("d/theirs", "text")
	wantErr(t, "rmdir", syscall.Rmdir(m.Path("d")), syscall.ENOTEMPTY)
}
