package inode

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"blobfused/azure"
	"blobfused/internal/testrun"
)

func open(t testing.TB, file *os.File) *Table[int] {
	t.Helper()
	table, err := Open[int](file)
	if err != nil {
		t.Fatal(err)
	}
	return table
}

func tempFile(t testing.TB) *os.File {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "table"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func describe(table *Table[int]) string {
	lines := []string{fmt.Sprint(table.lastID)}
	for n := range table.Nodes() {
		var parent uint64
		if n.parent != nil {
			parent = n.parent.ID
		}
		lines = append(lines, fmt.Sprintln(n.ID, parent, n.name, n.Ino, n.Type, n.Blob, n.Draft, n.lookups, n.handles, n.writers, len(n.children)))
	}
	for _, h := range table.handles {
		lines = append(lines, fmt.Sprintln("handle", h.ID, h.Node.ID, h.Write, h.Direct, h.Failure, h.Names, h.Place))
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

func TestANewWorkerSeesTheSameTable(t *testing.T) {
	file, random := tempFile(t), rand.New(rand.NewPCG(testrun.Seed(t), 6))
	table := open(t, file)
	for step := range uint64(20_000) {
		id := table.lastID - min(table.lastID-1, random.Uint64N(50))
		n, h, name := table.Node(id), table.Handle(random.Uint64N(20)), fmt.Sprint("name", step)
		switch op := random.IntN(6); {
		case op == 0 || n == nil || id == RootID:
			n = &Node[int]{Ino: random.Uint64N(100), Type: syscall.S_IFREG, Blob: &azure.Blob{Name: name, Size: int64(step), Modified: time.Unix(5, 0)}}
			n.Blob.Meta = azure.Metadata{{Key: "k", Value: strings.Repeat("v", 900)}}
			n.Blob.Held, n.Blob.Created, n.Blob.TagCount, n.Blob.MD5, n.Blob.VersionID = true, time.Unix(4, 0), 3, "md5", "version"
			n.Blob.Owner, n.Blob.Group, n.Blob.Permissions, n.Blob.Tier, n.Blob.Scope = "owner", "group", "rwx", "Cool", "scope"
			table.Add(n, table.Node(RootID), name)
			table.Hold(n)
		case op == 1:
			table.Move(n, table.Node(RootID), name)
		case op == 2:
			table.OpenHandle(random.Uint64N(20), n, step%2 == 0)
		case op == 3 && h != nil:
			table.List(h, len(h.Names)/2, []string{name, "x"})
			table.SetDirect(h)
			table.FailHandle(h, syscall.Errno(step%3))
			table.SetPlace(h, Place{Started: true, Passed: int64(step), Prefix: "d/", Marker: name, Pending: []string{"p"}, Skip: []string{"s", name}})
		case op == 4 && h != nil:
			table.CloseHandle(h)
		default:
			table.Forget(n, 1)
		}
		if err := table.Flush(); err != nil {
			t.Fatal(err)
		}
		if step%4000 == 3999 {
			want := describe(table)
			if table = open(t, file); describe(table) != want {
				t.Fatalf("after step %d the table loads as\n%s\nwant\n%s", step, describe(table), want)
			}
		}
	}
	if table.log.start == headerSize {
		t.Error("the log was never compacted")
	}
}

func TestATornStepIsLostWhole(t *testing.T) {
	file := tempFile(t)
	table := open(t, file)
	want := describe(table)
	table.Add(&Node[int]{Ino: 7}, table.Node(RootID), "a")
	table.Add(&Node[int]{Ino: 7}, table.Node(RootID), "b")
	if a, b := table.Node(2).Ino, table.Node(3).Ino; a == b {
		t.Errorf("two names share st_ino %d", a)
	}
	if err := table.Flush(); err != nil || file.Truncate(table.log.end-1) != nil {
		t.Fatal(err)
	}
	if got := describe(open(t, file)); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func FuzzRecords(f *testing.F) {
	seed := open(f, tempFile(f))
	seed.Add(&Node[int]{Blob: &azure.Blob{Props: azure.Props{Meta: azure.Metadata{{Key: "k"}}}}}, seed.Node(RootID), "a")
	seed.OpenHandle(9, seed.Node(2), true)
	f.Add(seed.log.pending[4:])
	f.Fuzz(func(t *testing.T, data []byte) {
		table := &Table[int]{nodes: map[uint64]*Node[int]{}, handles: map[uint64]*Handle[int]{}}
		for d := (&decoder{data: data}); len(d.data) > 0 && !d.bad; {
			left := len(d.data)
			if table.apply(d, map[uint64]uint64{}); len(d.data) >= left {
				t.Fatal("a record took no bytes")
			}
		}
	})
}

func TestNodesLastWhileAnythingRefersToThem(t *testing.T) {
	table := open(t, tempFile(t))
	dir, file := &Node[int]{Type: syscall.S_IFDIR}, &Node[int]{Draft: "draft"}
	table.Add(dir, table.Node(RootID), "dir")
	table.Add(file, dir, "file")
	table.Hold(file)
	table.OpenHandle(1, file, true)
	table.OpenHandle(1, file, true) // a replay
	if all, writers := file.Handles(); all != 1 || writers != 1 || !file.InKernel() || dir.InKernel() || !dir.IsDir() {
		t.Errorf("%d handles and %d writers in\n%s", all, writers, describe(table))
	}
	for i, release := range []func(){func() { table.Forget(file, 5) }, table.CloseAll, func() { file.Draft = "" }} {
		if table.Len() != 3 || dir.Child("file") != file || file.Parent() != dir {
			t.Fatalf("before step %d the table is\n%s", i, describe(table))
		}
		release()
		table.Collect(file)
	}
	if table.Len() != 1 || len(slices.Collect(table.Node(RootID).Children())) != 0 {
		t.Errorf("want only the root, got\n%s", describe(table))
	}
}

func TestReplacementGetsAnotherInodeNumberOnlyWhileTheOldFileIsOpen(t *testing.T) {
	table := open(t, tempFile(t))
	root := table.Node(RootID)
	replace := func() *Node[int] {
		if old := root.Child("log"); old != nil {
			table.Move(old, nil, "")
		}
		n := &Node[int]{Ino: 7}
		table.Add(n, root, "log")
		return n
	}
	first := replace()
	table.OpenHandle(1, first, false)
	second := replace()
	table.CloseAll()
	if third := replace(); first.Ino != 7 || second.Ino == 7 || third.Ino != 7 || first.Name() != "log" {
		t.Errorf("got the numbers %d, %d and %d", first.Ino, second.Ino, third.Ino)
	}
}

func TestLostStepIsMadeGoodByTheNextFlush(t *testing.T) {
	file := tempFile(t)
	table, n := open(t, file), &Node[int]{}
	table.Add(n, table.Node(RootID), "a")
	table.SetNotes(n, "notes")
	_ = table.SwapDeferredError(syscall.ESTALE)
	readOnly, err := os.Open(file.Name())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = readOnly.Close() }()
	if table.log.file = readOnly; table.Flush() == nil {
		t.Fatal("a write to a read-only file succeeded")
	}
	table.log.file = file
	if err := table.Flush(); err != nil {
		t.Fatal(err)
	}
	loaded := open(t, file)
	if describe(loaded) != describe(table) || loaded.Node(n.ID).Notes() != "notes" || loaded.SwapDeferredError(0) != syscall.ESTALE {
		t.Errorf("got\n%s\nwant\n%s", describe(loaded), describe(table))
	}
}

func TestUnknownFormatIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"bfinode9\x10\x00\x00\x00\x00\x00\x00\x00":                         "unknown format",
		magic + "\x10\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x7f\x01": "damaged",
	} {
		file := tempFile(t)
		if _, err := file.WriteString(text); err != nil {
			t.Fatal(err)
		}
		if _, err := Open[int](file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
