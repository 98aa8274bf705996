package fs

import (
	"cmp"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/cache"
)

func (m *Mount) readerLocked(n *node) *cache.Reader {
	if n.Live.reader == nil {
		n.Live.reader = m.view.Reader(n.Blob)
	}
	return n.Live.reader
}

// readResult is the bytes of a read, in the caller's buffer or lent by the cache.
type readResult struct{ cache.Loan }

func inBuffer(buf []byte) readResult { return readResult{cache.Loan{Parts: [][]byte{buf}}} }

func (r readResult) Size() int { return r.Len() }

func (r readResult) Slices() ([][]byte, fuse.Status) { return r.Parts, fuse.OK }

func (r readResult) Bytes(buf []byte) ([]byte, fuse.Status) { return buf[:r.CopyTo(buf)], fuse.OK }

func (r readResult) Done() { r.Return() }

func (o ops) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	var result readResult
	status := o.serve("read", interrupt, &in.InHeader, func(c *call) (err error) {
		result, err = c.read(buf[:in.Size], int64(in.Offset))
		c.client.Meter().Read(c.name, result.Size())
		return err
	})
	if !status.Ok() {
		return nil, status
	}
	return result, status
}

func (o ops) Readlink(interrupt <-chan struct{}, in *fuse.InHeader) (target []byte, status fuse.Status) {
	status = o.serve("readlink", interrupt, in, func(c *call) (err error) {
		if target, err = c.readInto(make([]byte, syscall.PathMax), 0); len(target) == syscall.PathMax {
			target, err = nil, syscall.ENAMETOOLONG
		}
		return err
	})
	return target, status
}

func (c *call) readInto(buf []byte, off int64) ([]byte, error) {
	result, err := c.read(buf, off)
	defer result.Done()
	return buf[:result.CopyTo(buf)], err
}

// source is where a read of a file gets its bytes.
type source struct {
	node   *node
	blob   *azure.Blob
	file   *draftState   // nil unless it has a draft
	reader *cache.Reader // nil if it has
	first  bool          // no bytes of the blob have been given to the kernel yet
	bare   bool          // the blob's evidence has yet to be collected
	byID   bool          // reader asks for the version by its ID
}

func (c *call) source() (source, error) {
	c.mu.Lock()
	defer c.unlock()
	n, err := c.nodeLocked()
	switch {
	case err != nil:
		return source{}, err
	case n.Live.file != nil:
		return source{node: n, blob: n.Blob, file: n.Live.file}, nil
	case n.Failure != 0 || n.Blob == nil:
		return source{}, cmp.Or(n.Failure, syscall.ESTALE)
	}
	n.Live.unused = false
	bare := c.lacksEvidenceLocked(n) && !followerOf(n).waiting
	return source{node: n, blob: n.Blob, reader: c.readerLocked(n), first: !n.Read, bare: bare, byID: readsByID(n)}, nil
}

// read returns bytes of the node's version. If the blob has changed, it goes on
// in a later version that holds them, or else in the service's copy of the old one.
// The caller must call Done on the result.
func (c *call) read(buf []byte, off int64) (readResult, error) {
	for losses := 0; ; {
		src, err := c.source()
		if err != nil {
			return readResult{}, err
		}
		got, err := c.readFrom(src, buf, off)
		if errors.Is(err, azure.ErrChanged) {
			losses++
			var n int
			n, err = c.readChanged(src, buf, off, losses)
			got = inBuffer(buf[:n])
		}
		if err == nil && (!src.first || got.Size() == 0 || c.markRead(src, got.Size())) {
			return got, nil
		}
		got.Done()
		again := err == nil || errors.Is(err, errMovedOn)
		if c.locked(func() { again = again || src.node.Live.file != src.file }); !again {
			return readResult{}, err
		}
	}
}

var errMovedOn = errors.New("the file has moved on to another version")

func (c *call) readFrom(src source, buf []byte, off int64) (readResult, error) {
	if src.file != nil {
		n, err := src.file.draft.ReadAt(c, buf, off)
		return inBuffer(buf[:n]), err
	}
	if off == 0 {
		c.prefetchAfter(src.node)
	}
	var collecting <-chan struct{}
	if src.bare { // an open for writing, or none at all, came before
		collecting = c.collect(src.node)
	}
	loan, err := src.reader.Borrow(c, off, len(buf))
	if collecting != nil && err == nil {
		_ = c.awaitUnlessSilent(collecting) // the bytes are good without evidence
	}
	return readResult{loan}, err
}

// markRead notes that the kernel is about to get bytes of the blob. It returns
// false if the node has meanwhile taken another version, which a node that nobody
// has read may do without proof.
func (c *call) markRead(src source, bytes int) bool {
	c.mu.Lock()
	defer c.unlock()
	n := src.node
	n.Read = true
	c.table.Save(n)
	if c.noOpens && !src.byID && int64(bytes) == src.blob.Size {
		n.Live.reader = nil // it has neither a pattern to follow nor opens to count, and is a third of a node's memory
	}
	return sameVersion(n.Blob, src.blob)
}

// readChanged handles a read that found its version replaced; losses counts how
// often in a row. It fails with errMovedOn if the read should start again.
func (c *call) readChanged(src source, buf []byte, off int64, losses int) (int, error) {
	n, b := src.node, src.blob
	if b == nil || src.file != nil {
		return 0, cmp.Or(c.catchUp(n, b), errMovedOn)
	}
	buf = buf[:max(0, min(int64(len(buf)), b.Size-off))]
	if losses > 1 && !src.byID && isLog(b) && c.readBusyLog(n, b, buf, off) {
		return len(buf), nil
	}
	err := c.catchUp(n, b)
	if errors.Is(err, azure.ErrChanged) && b.VersionID != "" && !src.byID {
		c.locked(func() {
			if n.Blob == b && !readsByID(n) {
				n.Live.reader = c.view.VersionReader(b)
				followerOf(n).byID = n.Live.reader
			}
		})
		return 0, errMovedOn
	}
	return 0, cmp.Or(err, errMovedOn)
}

func readsByID(n *node) bool {
	return n.Live.follower != nil && n.Live.reader != nil && n.Live.follower.byID == n.Live.reader
}

// readBusyLog reads from a blob whose versions are replaced before a request can
// name them. It takes the bytes from whichever is current, and proves afterwards
// that the blob has only grown since b.
func (c *call) readBusyLog(n *node, b *azure.Blob, buf []byte, off int64) (proved bool) {
	var versionJumps int
	c.locked(func() { versionJumps, proved = followerOf(n).versionJumps, canFollow(n) && sameVersion(n.Blob, b) })
	if !proved || c.proofStore().ReadLatest(c, b, buf, off) != nil || c.follow(n, c.await) != nil {
		return false
	}
	c.locked(func() { proved = canFollow(n) && followerOf(n).versionJumps == versionJumps && !n.Live.at.IsZero() })
	return proved
}
