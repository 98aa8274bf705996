package test

// An exclusive mount uses the kernel's writeback cache.

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

func writeInPieces(f *File, data string, piece int) {
	for p := range slices.Chunk([]byte(data), piece) {
		f.Write(string(p))
	}
}

func TestWriteCacheGathersSmallWritesOnExclusiveMountsOnly(t *testing.T) {
	const piece, pieces = 1000, 1000
	data := noise(1, piece*pieces)
	writes := func(flags ...string) int {
		m := mountEmpty(t, flags...)
		f := m.Create("file")
		writeInPieces(f, data, piece)
		wantEqual(t, "the size", m.Stat("file").Size, int64(len(data)))
		f.Close()
		m.Store.WantBlob("file", data)
		return int(m.Status().Operations["WRITE"])
	}
	wantAtMost(t, "WRITEs on an exclusive mount", writes("--exclusive"), pieces/20)
	for _, flags := range [][]string{nil, {"--exclusive", "--flush-interval=600"}} {
		if got := writes(flags...); got < pieces {
			t.Errorf("with %v the kernel gathered the writes into %d", flags, got)
		}
	}
}

func TestWriteCacheKeepsAppendsPatchesAndSizes(t *testing.T) {
	old := noise(1, 10_000)
	m := mountWith(t, map[string]string{"log": old, "db": old}, "--exclusive")
	a, b := m.Open("log", os.O_WRONLY|os.O_APPEND), m.Open("log", os.O_WRONLY|os.O_APPEND)
	a.Write("one")
	b.Write("two")
	a.Write("three")
	m.WantFile("log", old+"onetwothree")
	a.Close()
	m.Store.WantBlob("log", old+"onetwothree")
	b.Close()

	// The kernel still holds these bytes when the size is changed and the file is renamed.
	f := m.Open("db", os.O_WRONLY)
	f.WriteAt(5, "patch")
	f.WriteAt(20_000, "the end")
	check(t, unix.Fallocate(f.FD(), 0, 0, 15_000))
	f.Truncate(20_003)
	m.Rename("db", "moved")
	f.Close()
	m.Store.WantBlob("moved", patch(old, 5, "patch")+string(make([]byte, 10_000))+"the")

	f = m.Open("moved", os.O_RDWR)
	f.WriteAt(0, "gone")
	m.Remove("moved")
	f.Sync()
	wantText(t, "the unlinked file", f.ReadAt(0, 4), "gone")
	f.Close()
	wantEqual(t, "it is back in storage", m.Store.Has("moved"), false)
}

func TestWriteCacheStoresTheMtimeThatStatShows(t *testing.T) {
	m := mountWith(t, map[string]string{"appended": "old", "emptied": "old"}, "--exclusive")
	before := m.Stat("appended").Mtim
	m.List(".")
	got := m.spend(func() {
		m.Sh(`echo new >new; echo more >>appended; echo new >emptied`)
		f := m.Create("dated")
		f.Write("text")
		check(t, os.Chtimes(m.Path("dated"), time.Time{}, time.Unix(1e9, 5)))
		f.Close()
	})
	uploads := 4
	if *pidns { // the shell closes a duplicate before it writes, which stores the new file empty
		uploads++
	}
	wantEqual(t, "uploads", got.Total(testbed.Put), uploads)
	wantEqual(t, "changes of metadata", got.Total(testbed.SetMetadata), 0)
	wantEqual(t, "the mtime that was set", m.Stat("dated").Mtim, syscall.Timespec{Sec: 1e9, Nsec: 5})
	if m.Stat("appended").Mtim == before {
		t.Error("an append left the mtime alone")
	}
	other := m.Elsewhere().Mount()
	for _, name := range []string{"new", "appended", "emptied", "dated"} {
		wantEqual(t, "the stored mtime of "+name, other.Stat(name).Mtim, m.Stat(name).Mtim)
	}
}

func TestWriteCacheReportsAFailedWriteAtCloseAndPublishesNothing(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "good"}, "--exclusive", "--cache-size-mb=2", "--hard-limit")
	f := m.Create("file")
	for off := int64(0); off < 8*mib; off += 8 * kib { // no block is ever whole, so none can be dropped
		_, _ = f.Raw.WriteAt(make([]byte, 4*kib), off)
	}
	wantErr(t, "close", f.Raw.Close(), syscall.ENOSPC)
	m.WantFile("file", "good")
	m.Unmount()
	m.Store.WantBlob("file", "good")
}

func TestWriteCacheNeverOverwritesAWriterThatIgnoresTheLease(t *testing.T) {
	m := mountWith(t, map[string]string{"log": "old\n"}, "--exclusive")
	f := m.Open("log", os.O_WRONLY|os.O_APPEND)
	f.Write("ours\n")
	m.Store.Put("log", "theirs, and longer\n")
	wantErr(t, "close", f.Raw.Close(), syscall.ESTALE)
	m.Store.WantBlob("log", "theirs, and longer\n")
	wantKept(m.Bed, "log", "old\nours\n")
	m.WantFile("log", "theirs, and longer\n")
}

func TestWriteCacheNeverShowsAnotherVersionAtTheOldSize(t *testing.T) {
	needRoot(t)
	m := mountWith(t, map[string]string{"log": "one\n", "bound": "old"}, "--exclusive")
	f := m.Open("log", os.O_RDONLY)
	wantText(t, "the log", f.ReadAll(), "one\n")
	m.Mount().Sh(`echo two >>log`)
	eventually(t, patience, "a new open to see the second line", func() bool { return m.Read("log") == "one\ntwo\n" })
	wantText(t, "the file that was open", f.ReadAll(), "one\n")

	bound := filepath.Join(tempDir(t), "bound")
	check(t, errors.Join(os.WriteFile(bound, nil, 0o644), unix.Mount(m.Path("bound"), bound, "", unix.MS_BIND, "")))
	defer func() { check(t, unix.Unmount(bound, unix.MNT_DETACH)) }()
	m.Mount().Write("bound", "new, and longer")
	eventually(t, patience, "the new version", func() bool { return m.Read("bound") == "new, and longer" })
	_, err := os.ReadFile(bound)
	wantErr(t, "reading through the bind mount", err, syscall.ESTALE)
}

func TestWriteCacheOutlivesTheWorker(t *testing.T) {
	m, data := mountEmpty(t, "--exclusive"), noise(1, 12*mib)
	f := m.Create("file")
	writeInPieces(f, data[:5*mib+1], 4000)
	// Pages are on their way to the worker as it dies.
	check(t, unix.SyncFileRange(f.FD(), 0, 0, unix.SYNC_FILE_RANGE_WRITE))
	m.Supervisor.KillWorker()
	writeInPieces(f, data[5*mib+1:], 4000)
	m.Supervisor.KillWorker()
	check(t, errors.Join(f.Raw.Sync(), f.Raw.Close()))
	m.Store.WantBlob("file", data)
}

func TestWriteCacheIsEmptiedAtSIGTERM(t *testing.T) {
	m, data := mountEmpty(t, "--exclusive"), noise(1, 3*mib+1)
	m.Create("file").Write(data)
	wantEqual(t, "the exit status", m.Supervisor.Stop().Code, 0)
	m.Store.WantBlob("file", data)
}
