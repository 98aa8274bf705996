package cache

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// residentPages counts the pages of a file that the kernel has in memory.
func residentPages(t *testing.T, f *os.File, size int) int {
	mapped, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(mapped)) }()
	states := make([]byte, size/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(size), uintptr(unsafe.Pointer(&states[0]))); errno != 0 {
		t.Fatal(errno)
	}
	return bytes.Count(states, []byte{1})
}

func TestPageOutFreesAnUploadedChunkAndKeepsItsBytes(t *testing.T) {
	b := newWriteBed(t)
	disk, err := b.c.drafts.Space()
	must(t, err)
	if disk.Type == unix.TMPFS_MAGIC {
		t.Skip("TMPDIR is a tmpfs, whose pages are the only copy")
	}
	data := bytes.Repeat([]byte("page"), 1<<18)
	path := filepath.Join(b.c.drafts.Path(), "chunk")
	must(t, os.WriteFile(path, data, 0o600))
	f, err := os.Open(path)
	must(t, err)
	defer f.Close()
	must(t, f.Sync()) // the disk is faster than the upload

	uploaded := make(chan struct{})
	close(uploaded)
	b.c.pageOut("chunk", uploaded)
	if n, all := residentPages(t, f, len(data)), len(data)/os.Getpagesize(); n > all/2 {
		t.Errorf("%d of %d pages are still in memory", n, all)
	}
	got, err := os.ReadFile(path)
	must(t, err)
	b.wantSame("the chunk", got, data)
}
