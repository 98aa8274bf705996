package cache

import (
	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
)

const (
	// keptInMemory is how much of a draft stays in the kernel's page cache for its next reader.
	keptInMemory = 128 << 20
	// maxPageOuts bounds the threads that a slow disk can block in pageOut.
	maxPageOuts = 8
)

// pageOut frees the pages of a chunk's file once its upload is done, so that a large
// file does not push everything else out of the machine's memory.
//
// It has the disk write the file while storage receives it, and then drops what the
// disk has. So if the disk is the slower of the two, the pages stay, and nobody waits.
// It must not wait for the write: that would take an error which a later fsync is to report.
func (c *Container) pageOut(file string, uploaded <-chan struct{}) {
	c.advise(file, func(fd int) error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) })
	<-uploaded
	c.advise(file, func(fd int) error { return unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) })
}

// advise makes a call on a draft's file, unless too many are under way. A failure only costs memory.
func (c *Container) advise(file string, call func(fd int) error) {
	defer c.pageOuts.Add(-1)
	if c.pageOuts.Add(1) <= maxPageOuts {
		_ = c.drafts.With(file, unix.O_RDONLY, func(f folder.File) error { return call(int(f)) })
	}
}
