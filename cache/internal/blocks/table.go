// Package blocks holds the blocks that are in memory, for all mounts of a worker.
//
// The Table has the blocks that are on their way to a reader. Whoever first asks
// for a block claims it, fills it and publishes it, and all others wait for that.
// A block leaves once it has been read and the disk has it, or when its memory is
// needed. It stays a little longer if several mounts are streaming its file.
// Blocks that are read from the disk again go to Hot, which is ristretto.
//
// What must hold:
//
//   - A block's bytes may be touched only by someone who holds a reference, and
//     are written only before Publish.
//   - Nobody waits for memory to be freed. What cannot be reclaimed is bounded by
//     those who hold it: guesses by their Allowance, and the disk's queue by HoldForDisk.
package blocks

import (
	"container/list"
	"sync"
	"time"

	"blobfused/cache/internal/store"
)

// overhead is what a block takes beside its bytes.
const overhead = 512

// File names a version in the table. Files of two owners share nothing.
type File struct {
	Owner any
	store.File
}

type key struct {
	file  File
	index uint32
}

// Block is one block of a File.
type Block struct {
	key    key
	Source any           // what the claimer passed to Acquire
	ready  chan struct{} // closed by Publish and Fail

	// The claimer sets these, and others read them once the block is ready.
	buffer // with no slab if it is on the Go heap
	err    error

	// Guarded by Table.mu.
	refs    int
	unread  int64 // bytes that no reader has had
	guess   bool  // it is being kept for a reader that has yet to come
	stored  bool  // the disk has it
	saving  bool  // it is in the disk's queue
	backlog bool  // it counts in Table.backlog
	gone    bool  // it has left the table
	idle    *list.Element
	idleOn  *idleList
	idledAt time.Time
}

// Index is the block's place in its file.
func (b *Block) Index() uint32 { return b.key.index }

// Ready is closed once the block has its bytes, or has failed.
func (b *Block) Ready() <-chan struct{} { return b.ready }

// Pending says whether Ready is still open.
func (b *Block) Pending() bool {
	select {
	case <-b.ready:
		return false
	default:
		return true
	}
}

// Result is for a block that is ready.
func (b *Block) Result() ([]byte, error) { return b.data, b.err }

func (b *Block) length() int64 { return b.key.file.BlockLen(b.key.index) }

func (b *Block) cost() int64 { return int64(cap(b.data)) + overhead }

// idleList holds blocks with no reference, the longest idle first.
type idleList struct {
	list.List
	bytes int64
}

// Table is safe for concurrent use.
type Table struct {
	mu        sync.Mutex
	blocks    map[key]*Block
	pool      pool
	growing   bool // a slab is being mapped
	grown     sync.Cond
	budget    budget
	used      int64 // by the blocks that have a buffer
	forDisk   int64 // by those in the disk's queue
	backlog   int64 // by those of them that no allowance counts
	spent     idleList
	unread    idleList
	active    bool // memory was taken since the last sweep
	sweeper   *time.Timer
	claimants claimants
}

// NewTable returns a table for a process that may use memory bytes in all.
func NewTable(memory int64) *Table {
	t := &Table{blocks: map[key]*Block{}, pool: pool{bare: map[*slab][][]byte{}}, budget: budget{memory: memory, heap: goMemory}}
	t.grown.L = &t.mu
	return t
}

// Range is the blocks from First up to End.
type Range struct{ First, End uint32 }

// Acquire returns a reference to each block of need. Those that were not in the
// table are claimed for the caller, together with their neighbours within around
// that were not either. The caller must Publish or Fail each claimed block.
func (t *Table) Acquire(f File, need, around Range, source any) (held, claimed []*Block) {
	t.mu.Lock()
	defer t.mu.Unlock()
	absent := func(i uint32) bool { return t.blocks[key{f, i}] == nil }
	all := need
	for all.First > around.First && absent(all.First) && absent(all.First-1) {
		all.First--
	}
	for all.End < around.End && absent(all.End-1) && absent(all.End) {
		all.End++
	}
	for i := all.First; i < all.End; i++ {
		b := t.blocks[key{f, i}]
		if b == nil {
			b = t.claimLocked(key{f, i}, source)
			claimed = append(claimed, b)
		}
		if i >= need.First && i < need.End {
			t.refLocked(b)
			held = append(held, b)
		}
	}
	return held, claimed
}

// Guess claims the blocks of r that are not in the table, for a reader that has
// yet to come. Unless it will come soon, they leave as soon as the disk has them.
func (t *Table) Guess(f File, r Range, soon bool, source any) (claimed []*Block) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := r.First; i < r.End; i++ {
		if t.blocks[key{f, i}] == nil {
			b := t.claimLocked(key{f, i}, source)
			if b.guess = soon; !soon {
				b.unread = 0
			}
			claimed = append(claimed, b)
		}
	}
	return claimed
}

func (t *Table) claimLocked(k key, source any) *Block {
	b := &Block{key: k, Source: source, ready: make(chan struct{}), refs: 1}
	b.unread = b.length()
	t.blocks[k] = b
	return b
}

// Sources returns the Source of each block of r, and nil for one that is not in the table.
func (t *Table) Sources(f File, r Range) []any {
	sources := make([]any, r.End-r.First)
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range sources {
		if b := t.blocks[key{f, r.First + uint32(i)}]; b != nil {
			sources[i] = b.Source
		}
	}
	return sources
}

// Publish makes a claimed block ready, and gives up the claim.
func (t *Table) Publish(b *Block, stored bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b.stored = b.stored || stored
	close(b.ready)
	t.unrefLocked(b)
}

// Fail gives up the claim on blocks that have no bytes. Whoever asks next claims them again.
func (t *Table) Fail(claimed []*Block, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, b := range claimed {
		b.err = err
		close(b.ready)
		t.removeLocked(b)
		t.unrefLocked(b)
	}
}

// Release gives up a reference. read is how many of the block's bytes the caller used.
func (t *Table) Release(b *Block, read int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b.unread -= read
	t.countBacklogLocked(b)
	t.unrefLocked(b)
}

// Pass counts the blocks of r as read, for a reader that has skipped them.
// They would otherwise push out guesses that are still wanted.
func (t *Table) Pass(f File, r Range) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := r.First; i < r.End; i++ {
		if b := t.blocks[key{f, i}]; b != nil {
			t.refLocked(b)
			b.unread = 0
			t.countBacklogLocked(b)
			t.unrefLocked(b)
		}
	}
}

// HoldForDisk takes a reference for the disk's queue, which Stored gives up. It
// refuses once the disk has fallen far behind the readers. A burst of guesses
// is no such sign, since they stay in memory in any case.
func (t *Table) HoldForDisk(b *Block) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.backlog > t.budget.limit/2 || t.forDisk > t.budget.limit {
		return false
	}
	t.forDisk += b.cost()
	t.refLocked(b)
	b.saving = true
	t.countBacklogLocked(b)
	return true
}

// Stored ends HoldForDisk.
func (t *Table) Stored(b *Block, stored bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forDisk -= b.cost()
	b.stored, b.saving = b.stored || stored, false
	t.countBacklogLocked(b)
	t.unrefLocked(b)
}

func (t *Table) countBacklogLocked(b *Block) {
	counts := b.saving && (!b.guess || b.unread <= 0)
	if counts && !b.backlog {
		t.backlog += b.cost()
	} else if b.backlog && !counts {
		t.backlog -= b.cost()
	}
	b.backlog = counts
}

// Retain takes one more reference to a block that the caller holds.
func (t *Table) Retain(b *Block) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.refLocked(b)
}

// ReleaseStored gives up a reference to a block that the caller has put on the disk.
func (t *Table) ReleaseStored(b *Block, stored bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b.stored = b.stored || stored
	t.unrefLocked(b)
}

func (t *Table) refLocked(b *Block) {
	b.refs++
	b.wake()
}

// wake takes a block off its idle list.
func (b *Block) wake() {
	if b.idle != nil {
		b.idleOn.Remove(b.idle)
		b.idleOn.bytes -= b.cost()
		b.idle = nil
	}
}

func (t *Table) unrefLocked(b *Block) {
	if b.refs--; b.refs > 0 {
		return
	}
	_, shared := t.claimants.shared[b.key.file] // another mount's reader may be just behind
	if b.gone || b.stored && b.unread <= 0 && !shared {
		t.removeLocked(b)
		return
	}
	b.idleOn = &t.spent
	if b.guess && b.unread > 0 {
		b.idleOn = &t.unread
	}
	b.idle, b.idledAt = b.idleOn.PushBack(b), time.Now()
	b.idleOn.bytes += b.cost()
}

// removeLocked takes a block out of the table. Its memory goes with its last reference.
func (t *Table) removeLocked(b *Block) {
	if !b.gone {
		delete(t.blocks, b.key)
		b.gone = true
	}
	if b.refs > 0 || b.data == nil {
		return
	}
	b.wake()
	t.used -= b.cost()
	if b.slab != nil {
		t.pool.put(b.buffer)
	} else {
		putSmall(b.data)
	}
	b.buffer = buffer{}
}

// Forget removes the blocks of the files that match selects.
func (t *Table) Forget(match func(File) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for k, b := range t.blocks {
		if match(k.file) {
			t.removeLocked(b)
		}
	}
}
