package test

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

// eachSize runs a test with a file that takes one request, and with one whose
// first blocks are staged while it is still open.
func eachSize(t *testing.T, test func(t *testing.T, data string)) {
	t.Run("small", func(t *testing.T) { test(t, "some text") })
	t.Run("large", func(t *testing.T) { test(t, noise(1, 17*mib)) })
}

func TestRenameOfOpenFileStoresUnderNewName(t *testing.T) {
	eachSize(t, func(t *testing.T, data string) {
		m := mountWith(t, map[string]string{"old": data, "taken": "other"})
		fresh, edited := m.Create("draft"), m.Open("old", os.O_WRONLY|os.O_APPEND)
		fresh.Write(data)
		edited.Write("before")
		m.Rename("draft", "final")
		m.Rename("old", "taken")
		fresh.Write("after")
		edited.Write("after")
		fresh.Close()
		edited.Close()
		m.Store.WantBlobs(map[string]string{"final": data + "after", "taken": data + "beforeafter"})
		m.WantList(".", "final", "taken")
	})
}

func TestRenameOfDirectoryTakesItsOpenFiles(t *testing.T) {
	eachSize(t, func(t *testing.T, data string) {
		m := mountWith(t, map[string]string{"a/b/edited": "old", "a/read": data})
		fresh, edited, read := m.Create("a/b/new"), m.Open("a/b/edited", os.O_WRONLY|os.O_APPEND), m.Open("a/read", os.O_RDONLY)
		fresh.Write(data)
		m.Rename("a", "z")
		fresh.Write("after")
		edited.Write("after")
		wantText(t, "the open file", read.ReadAll(), data)
		fresh.Close()
		edited.Close()
		m.Store.WantBlobs(map[string]string{"z/b/new": data + "after", "z/b/edited": "oldafter", "z/read": data})
		m.WantList(".", "z/")
	})
}

func TestUnlinkedFileStaysUsableAndDoesNotComeBack(t *testing.T) {
	eachSize(t, func(t *testing.T, data string) {
		m := mountWith(t, map[string]string{"cold": data})
		cold, fresh := m.Open("cold", os.O_RDWR), m.Create("fresh")
		fresh.Write(data)
		m.Remove("cold")
		m.Remove("fresh")
		m.Store.WantBlobs(nil)
		for _, f := range []*File{cold, fresh} {
			wantText(t, "the unlinked file", f.ReadAll(), data)
			f.WriteAt(int64(len(data)), "more")
			f.Sync()
			wantText(t, "the unlinked file", f.ReadAll(), data+"more")
			f.Close()
		}
		m.WantList(".")
		m.Unmount()
		m.Store.WantBlobs(nil)
		wantEqual(t, "journal entries", len(m.Supervisor.Status().Journal), 0)
	})
}

func TestFileReplacedByRenameStaysWithItsHolder(t *testing.T) {
	m := mountWith(t, map[string]string{"read": "old bytes", "written": "old bytes", "a": "A", "b": "B"})
	read, written := m.Open("read", os.O_RDONLY), m.Open("written", os.O_RDWR)
	m.Rename("a", "read")
	m.Rename("b", "written")
	written.Write("OLD")
	wantText(t, "the reader's file", read.ReadAll(), "old bytes")
	wantText(t, "the writer's file", written.ReadAll(), "OLD bytes")
	written.Close()
	m.Store.WantBlobs(map[string]string{"read": "A", "written": "B"})
}

func TestUnlinkedNameCanBeUsedAgainWhileOpen(t *testing.T) {
	m := mountEmpty(t)
	old := m.Create("name")
	old.Write("old")
	m.Remove("name")
	m.Write("name", "new")
	old.Close()
	m.WantFile("name", "new")
	m.Store.WantBlobs(map[string]string{"name": "new"})
}

func TestUnnamedFileIsStoredOnlyOnceLinked(t *testing.T) {
	eachSize(t, func(t *testing.T, data string) {
		m := mountWith(t, map[string]string{"taken": "theirs"})
		linked, dropped := m.Open(".", os.O_RDWR|unix.O_TMPFILE), m.Open(".", os.O_RDWR|unix.O_TMPFILE)
		linked.Write(data)
		dropped.Write(data)
		dropped.Close()
		link := func(name string) error {
			return unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", linked.FD()), unix.AT_FDCWD, m.Path(name), unix.AT_SYMLINK_FOLLOW)
		}
		wantErr(t, "linking to a taken name", link("taken"), unix.EEXIST)
		check(t, link("named"))
		wantErr(t, "linking again", link("second"), unix.EPERM)
		linked.Write("more")
		linked.Close()
		m.Store.WantBlobs(map[string]string{"taken": "theirs", "named": data + "more"})
	})
}

func TestShellRedirectionUploadsOnceAndNeverEmpty(t *testing.T) {
	m := mountWith(t, map[string]string{"existing": "old\n"})
	empty := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Put}, If: func(r *testbed.Request) bool { return r.ContentLength == 0 }, Do: testbed.Pass})
	for _, script := range []string{`echo "$1" >existing`, `/bin/echo "$1" >existing`, `{ /bin/true; echo "$1"; } >existing`, `echo "$1" | cat >existing`} {
		m.Proxy.Reset()
		m.Sh(script, script)
		m.Store.WantBlob("existing", script+"\n")
		wantEqual(t, "uploads for "+script, m.Proxy.Counts().Total(testbed.Changes...), 1)
	}
	wantEqual(t, "empty uploads", empty.Hits(), 0)
}

func TestBareTruncationCommitsAtFsyncOrLastRelease(t *testing.T) {
	m := mountWith(t, map[string]string{"synced": "old", "released": "old"})
	synced, released := m.Create("synced"), m.Create("released")
	duplicate, err := syscall.Dup(released.FD())
	check(t, err)
	check(t, syscall.Close(duplicate))
	m.Store.WantBlob("released", "old")
	synced.Sync()
	m.Store.WantBlob("synced", "")
	released.Close()
	m.Store.AwaitBlob(patience, "released", "")
}

func TestBareTruncationWinsOverAChangeThatTheMountHasNotSeen(t *testing.T) {
	m := mountWith(t, map[string]string{"log": "one\n"})
	m.Sh(`cat log log`)
	m.Store.Put("log", "one\ntwo\n")
	m.Sh(`: >log`)
	if *pidns { // the last close looks like any other, so the commit follows the release
		m.Store.AwaitBlob(patience, "log", "")
	}
	m.Store.WantBlob("log", "")
}

func TestEmptyNewFileIsStored(t *testing.T) {
	m := mountEmpty(t)
	m.Sh(`touch touched; : >redirected`)
	m.Unmount()
	m.Store.WantBlobs(map[string]string{"touched": "", "redirected": ""})
}

func TestOpenFilesSeeEachOthersWrites(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "0123456789"})
	reader, a, b := m.Open("file", os.O_RDONLY), m.Open("file", os.O_RDWR), m.Open("file", os.O_RDWR)
	wantText(t, "the file", reader.ReadAll(), "0123456789")
	a.WriteAt(0, "a")
	b.WriteAt(10, "b")
	wantText(t, "the file", reader.ReadAll(), "a123456789b")
	wantEqual(t, "the size", m.Stat("file").Size, 11)
	m.Store.WantBlob("file", "0123456789")
	a.Close()
	b.Truncate(3)
	b.Close()
	wantText(t, "the file", reader.ReadAll(), "a12")
	m.Store.WantBlob("file", "a12")
}

func TestAppendersInterleaveWholeLines(t *testing.T) {
	m := mountWith(t, map[string]string{"log": "first\n"})
	m.Sh(`for w in a b c d; do (for i in $(seq 25); do echo "$w-line" >>log; done) & done; wait`)
	stored := m.Store.Get("log")
	wantEqual(t, "the size", len(stored), len("first\n")+100*len("a-line\n"))
	for _, writer := range "abcd" {
		wantEqual(t, "lines of one writer", strings.Count(stored, string(writer)+"-line\n"), 25)
	}
}

func TestSyncWritesAreStoredWhenTheyReturn(t *testing.T) {
	m := mountEmpty(t)
	for mode, access := range map[string]int{"write": os.O_WRONLY, "append": os.O_WRONLY | os.O_APPEND, "update": os.O_RDWR} {
		for name, flag := range map[string]int{mode + "-sync": unix.O_SYNC, mode + "-dsync": unix.O_DSYNC} {
			f := m.Open(name, access|os.O_CREATE|flag)
			f.Write("one")
			m.Store.WantBlob(name, "one")
			f.Write("two")
			m.Store.WantBlob(name, "onetwo")
		}
		f := m.Open(mode, access|os.O_CREATE)
		_, err := unix.Pwritev2(f.FD(), [][]byte{[]byte("one")}, 0, unix.RWF_DSYNC)
		check(t, err)
		m.Store.WantBlob(mode, "one")
	}
}

func TestAppendGoesAfterASyncAppendWhoseWriterWasKilled(t *testing.T) {
	m := mountWith(t, map[string]string{"log": "one\n"})
	f := m.Open("log", os.O_WRONLY|os.O_APPEND)
	gate := testbed.NewGate()
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Times: 1, Do: gate.HoldReply})
	writer := python(m.Dir, `
import os
os.write(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_SYNC), b"two two two\n")`).Start(t)
	awaitHeld(t, gate)
	writer.Signal(syscall.SIGKILL)
	eventually(t, patience, "the write to fail", func() bool { return procStatus(writer.process.Pid, "VmSize") == "" })
	gate.Open()
	writer.Wait(patience)
	f.Write("three\n")
	f.Close()
	m.Store.WantBlob("log", "one\ntwo two two\nthree\n")
}

// The kernel sends a large write in parts. If a later one fails, the program gets a
// short count and no error, and writes the rest again.
func TestSyncAppendThatFailsHalfwayIsNotStoredTwice(t *testing.T) {
	m := mountWith(t, map[string]string{"log": ""})
	data := noise(1, 3*mib/4)
	f := m.Open("log", os.O_WRONLY|os.O_APPEND|os.O_SYNC)
	fault := m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Skip: 1, Do: testbed.Fail(500, "InternalError")})
	stored, err := unix.Write(f.FD(), []byte(data))
	if err != nil || stored == len(data) {
		t.Fatalf("the write gave %d and %v, not a short count", stored, err)
	}
	fault.Remove()
	_, err = unix.Write(f.FD(), []byte(data[stored:]))
	wantErr(t, "writing the rest", err, syscall.EIO)
	m.Supervisor.KillWorker()
	_, err = unix.Write(f.FD(), []byte(data[stored:]))
	wantErr(t, "writing it to a new worker", err, syscall.EIO)

	m.Sh("echo more >>log")
	f.Close()
	m.Store.WantBlob("log", data+"more\n")
}

func TestDescriptorStaysFailedAfterASyncWriteInPlace(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "old text"})
	f := m.Open("f", os.O_WRONLY)
	fault := m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Fail(500, "InternalError")})
	_, err := unix.Pwritev2(f.FD(), [][]byte{[]byte("new")}, 0, unix.RWF_DSYNC)
	wantErr(t, "the write", err, syscall.EIO)
	fault.Remove()
	_, err = unix.Pwrite(f.FD(), []byte("more"), 4)
	wantErr(t, "the next write", err, syscall.EIO)
	f.Close()
	m.Store.WantBlob("f", "new text")
}

func TestClosedFileGoesUpAfterASyncAppendFailedInAnOutage(t *testing.T) {
	m := mountEmpty(t, "--write-back")
	outage := m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Fail(500, "InternalError")})
	m.Sh("echo closed >log")
	f := m.Open("log", os.O_WRONLY|os.O_APPEND|os.O_SYNC)
	_, err := unix.Write(f.FD(), []byte("synced\n"))
	wantErr(t, "the append", err, syscall.EIO)
	_ = f.Raw.Close() // it may report the outage too
	outage.Remove()
	m.Store.AwaitBlob(patience, "log", "closed\nsynced\n")
}

func TestLargeWriteOnASyncMountIsOneCommit(t *testing.T) {
	m := mountEmpty(t, "-o", "sync")
	f := m.Open("f", os.O_WRONLY|os.O_CREATE)
	m.Proxy.Reset()
	f.Write(noise(1, mib))
	wantEqual(t, "uploads", m.Proxy.Counts().Total(testbed.Changes...), 1)
	m.Store.WantBlob("f", noise(1, mib))
}

func TestWriteOnlyFileTakesNoPagesAndLeavesNoneStale(t *testing.T) {
	old, fresh := noise(1, mib), noise(2, mib)
	m := mountWith(t, map[string]string{"f": old})
	m.Read("f")
	f := m.Open("f", os.O_WRONLY)
	m.WantFile("f", old)
	f.Write(fresh)
	python(m.Dir, `
import ctypes, mmap, os, re
if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6):
    with open("f", "rb") as f:
        mapping = mmap.mmap(f.fileno(), 0, mmap.MAP_PRIVATE)
    pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(mapping)), ctypes.c_size_t(len(mapping)), pages) == 0
    assert not any(pages.raw), "the kernel has kept pages of the file"
`).Must(t)
	m.WantFile("f", fresh)
	f.Close()
	m.Store.WantBlob("f", fresh)
}

func TestDirectIOAgreesWithThePageCache(t *testing.T) {
	data := noise(1, 3*mib)
	m := mountWith(t, map[string]string{"source": data, "target": noise(2, 3*mib)})
	m.Read("target")
	m.Sh(`dd if=source of=target bs=64K iflag=direct oflag=direct conv=notrunc status=none`)
	m.WantFile("target", data)
	m.Store.WantBlob("target", data)
}

// Mappings belong in a child: a page fault here would stop the proxy that it waits for.
func TestSharedMappingsAreStored(t *testing.T) {
	data := noise(1, mib)
	m := mountWith(t, map[string]string{"synced": data, "late": data})
	python(m.Dir, `
import ctypes, mmap, os
with open("synced", "r+b") as f, mmap.mmap(f.fileno(), 0) as m:
    m[5000:5004] = b"edit"
    assert os.pread(f.fileno(), 4, 5000) == b"edit"
    os.pwrite(f.fileno(), b"seen", 9000)
    assert m[9000:9004] == b"seen"
    m.flush()

# Python's mmap keeps a descriptor, so libc makes the one that outlives its file's close.
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
fd = os.open("late", os.O_RDWR)
address = libc.mmap(None, ctypes.c_size_t(8192), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_long(0))
os.close(fd)
ctypes.memmove(address + 5000, b"late", 4)
`).Must(t)
	m.Store.WantBlob("synced", patch(patch(data, 5000, "edit"), 9000, "seen"))
	m.Store.AwaitBlob(patience, "late", patch(data, 5000, "late"))
}

func TestProgramsRunFromTheMount(t *testing.T) {
	m := mountEmpty(t)
	m.Sh(`cp /bin/echo program; ./program`)
	wantEqual(t, "the output", m.Elsewhere().Mount("-o", "ro").Sh(`./program ran`), "ran\n")
}

func TestLocksExcludeWithinAMount(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "text"})
	a, b := m.Open("file", os.O_RDWR), m.Open("file", os.O_RDWR)
	lock := func(f *File, start int64) error {
		return unix.FcntlFlock(f.Raw.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: start, Len: 10})
	}
	check(t, unix.Flock(a.FD(), unix.LOCK_EX))
	check(t, lock(a, 0))
	// A commit and a rename each make a new version of the blob, and must keep the locks.
	a.Write("edit")
	a.Sync()
	m.Rename("file", "moved")
	for _, f := range []*File{b, m.Open("moved", os.O_RDWR)} {
		wantErr(t, "flock", unix.Flock(f.FD(), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
		wantErr(t, "fcntl", lock(f, 5), unix.EAGAIN)
	}
	check(t, lock(b, 10))
	a.Close()
	check(t, unix.Flock(b.FD(), unix.LOCK_EX|unix.LOCK_NB))
	check(t, lock(b, 0))
}

func TestSeekPastTheEndAndPatchAfterFsync(t *testing.T) {
	m := mountEmpty(t)
	want := noise(1, 12*mib) // one and a half blocks
	f := m.Create("file")
	f.Write(want)
	f.Sync()
	m.Store.WantBlob("file", want)
	for _, off := range []int{100, 8*mib - 2, 12*mib - 2, 12*mib + 5000} {
		f.WriteAt(int64(off), "patch")
		want = patch(want, off, "patch")
	}
	_, err := f.Raw.Seek(0, io.SeekEnd)
	check(t, err)
	f.Write(noise(2, 6*mib))
	want += noise(2, 6*mib)
	wantText(t, "the open file", f.ReadAll(), want)
	f.Close()
	m.Store.WantBlob("file", want)
}

// patch is what pwrite makes of a file.
func patch(data string, off int, text string) string {
	data += zeros(max(0, off+len(text)-len(data)))
	return data[:off] + text + data[off+len(text):]
}

func zeros(n int) string { return strings.Repeat("\x00", n) }

// python runs a script with the system's interpreter, which has the packaged libraries.
func python(dir, script string, args ...string) Command {
	return Command{Args: append([]string{"/usr/bin/python3", "-I", "-c", script}, args...), Dir: dir}
}
