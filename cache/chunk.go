package cache

import (
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/life"
	"blobfused/cache/internal/span"
)

// The service's limits on a block blob.
const (
	maxBlocks    = 50_000
	maxBlockSize = 4000 << 20
	// MaxSize is the size of the largest file.
	MaxSize = maxBlocks * maxBlockSize
)

// chunk is a fixed range of a draft, with a sparse file of its own. Once all of
// it is written it can be staged as one block, and then dropped.
type chunk struct {
	Start  int64    `json:"start"`
	Local  span.Set `json:"local,omitempty"` // the bytes in the file
	Dirty  span.Set `json:"dirty,omitempty"` // the bytes that differ from the base
	Block  string   `json:"block,omitempty"` // its ID, if all of it is staged
	Sum    uint32   `json:"sum,omitempty"`   // over Local, if Summed
	Summed bool     `json:"summed,omitempty"`

	cost    int64  // what the cache is charged for the file
	cuts    uint64 // counts the times that the file has lost bytes, so that a reader can notice
	prefix  prefixSums
	sending *sending // nil unless it is on its way to storage
	synced  bool     // the file has been synced to disk since it was last written
}

// end is where the bytes in the chunk's file end.
func (k *chunk) end() int64 { return k.Local[len(k.Local)-1].End }

// cancelUpload ends the chunk's upload, because its bytes are about to change.
func (k *chunk) cancelUpload() {
	if k.sending != nil {
		k.sending.cancel()
		k.sending = nil
	}
}

// chunkUnit is the size of a file's first chunks. Eight must fit in capacity, so that
// the writer can fill some while others are uploaded.
func chunkUnit(capacity int64) int64 {
	return min(8<<20, int64(1)<<(bits.Len64(uint64(max(capacity/8, 64<<10)))-1))
}

// chunkAt returns the range of the chunk that holds off. Chunks grow fourfold
// after each few thousand, so that a large file does not run out of blocks.
func chunkAt(unit, off int64) span.Span {
	size, from := unit, int64(0)
	for size < maxBlockSize && off >= 4096*size {
		size, from = min(4*size, maxBlockSize), 4096*size
	}
	start := off - (off-from)%size
	return span.Span{Start: start, End: start + size}
}

func (k *chunk) dropped() bool { return len(k.Local) == 0 && len(k.Dirty) > 0 }

// isPrefix says whether the file is one run of bytes from its start.
func (k *chunk) isPrefix() bool { return len(k.Local) == 1 && k.Local[0].Start == k.Start }

func (d *Draft) fileOf(k *chunk) string { return fmt.Sprintf("%s.%x", d.id, k.Start) }

// chargeChunkLocked brings the cache's account in step with k.Local.
func (d *Draft) chargeChunkLocked(k *chunk) {
	var cost, counted int64
	for _, s := range k.Local {
		end := pages(s.End)
		cost += end - max(counted, s.Start/page*page)
		counted = end
	}
	if cost != k.cost {
		d.chargeLocked(cost-k.cost, min(cost, 1)-min(k.cost, 1))
		k.cost = cost
	}
}

// releaseLocked deletes a chunk's file.
func (d *Draft) releaseLocked(k *chunk) {
	if k.cost > 0 {
		d.c.drafts.Remove(d.fileOf(k))
	}
	if d.writer.open != nil && d.writer.open.chunk == k {
		d.writer.closeFile()
	}
	k.Local, k.Summed, k.prefix = nil, false, prefixSums{}
	k.cuts++
	d.chargeChunkLocked(k)
	if len(k.Dirty) == 0 {
		delete(d.chunks, k.Start)
	}
}

// sumUnlocked reads the checksum of a chunk that nobody may change. It lets go
// of Draft.mu meanwhile, so that a stat need not wait.
func (d *Draft) sumUnlocked(k *chunk) (sum uint32, err error) {
	local := k.Local
	d.mu.Unlock()
	defer d.mu.Lock()
	err = d.c.drafts.With(d.fileOf(k), unix.O_RDONLY, func(f folder.File) error {
		for _, s := range local {
			if sum, err = checksum(sum, f, s.Start-k.Start, s.Len()); err != nil {
				return err
			}
		}
		return nil
	})
	return sum, err
}

// drop deletes one of the chunks that expendable accepts, whose bytes storage must have.
// It takes the lowest, but the file's first chunk last, since writers go back to headers.
func (d *Draft) drop(expendable func(*chunk) bool) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.pins.Load() > 0 || d.head.Phase == life.Unlinked || d.head.Phase.SetAside() || d.unverified {
		return false // these bytes must last on this disk
	}
	// As an unsigned number, Start-1 is largest for the chunk at 0, so that one sorts last.
	var first *chunk
	for _, k := range d.chunks {
		promised := len(k.Dirty) > 0 && k.Start < d.head.Acked-1 // a close has said that it is safe on this disk
		if len(k.Local) > 0 && !promised && k != d.writer.busy && (first == nil || uint64(k.Start-1) < uint64(first.Start-1)) && expendable(k) {
			first = k
		}
	}
	if first == nil {
		return false
	}
	local, dropped := first.Local, d.dropped
	first.Local, d.dropped = nil, dropped || len(first.Dirty) > 0
	if d.saveLocked(first) != nil {
		first.Local, d.dropped = local, dropped
		return false
	}
	d.releaseLocked(first)
	return true
}

func (d *Draft) dirtyLocked() (dirty span.Set) {
	for _, k := range d.sortedLocked() {
		for _, s := range k.Dirty {
			dirty.Add(s.Start, s.End)
		}
	}
	return dirty
}
