package blocks

// How the table takes memory for its blocks, and gives it back.

import (
	"time"

	"blobfused/cache/internal/store"
)

const (
	// How long a block stays that nobody asks for. An idle worker thus gives back its memory.
	spentLife  = 2 * time.Second
	unreadLife = time.Minute
	// maxPrepared is about what a long stream's first read-ahead fills.
	maxPrepared = 96 << 20
)

// Buffer gives a claimed block its memory, for the claimer to fill. It is called
// as the bytes arrive, so a download that stalls holds next to none.
func (t *Table) Buffer(b *Block) []byte {
	if b.data != nil {
		return b.data
	}
	n := b.length()
	t.mu.Lock()
	limit := t.budget.get(time.Now())
	for t.used+n > limit && t.reclaimLocked(limit) {
	}
	if n > store.BlockSize/2 {
		t.growLocked(t.pool.empty)
		b.buffer = t.pool.get()
	}
	if b.slab != nil {
		t.used += store.BlockSize + overhead
	} else {
		t.used += smallSize(n) + overhead
	}
	t.pool.trim(limit - t.used + 2*store.BlockSize)
	t.markActiveLocked()
	t.mu.Unlock()
	if b.slab == nil {
		b.data = getSmall(n)
	}
	b.data = b.data[:n]
	return b.data
}

// Prepare says that a stream of so many bytes may be about to arrive. The pool then
// takes its page faults in the background, while the first round trip is waited for.
func (t *Table) Prepare(bytes int64) {
	go func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.growLocked(func() bool {
			return t.used+t.pool.freeBytes()+hugePage <= min(bytes, maxPrepared, t.budget.get(time.Now())*3/4)
		})
	}()
}

// growLocked adds slabs to the pool, one at a time, while short is true and the kernel
// gives them. It lets go of the lock for each, since a page fault can take milliseconds.
func (t *Table) growLocked(short func() bool) {
	for short() {
		if t.growing {
			t.grown.Wait()
			continue
		}
		t.growing = true
		t.mu.Unlock()
		s := newSlab()
		t.mu.Lock()
		t.growing = false
		t.grown.Broadcast()
		if s == nil {
			return
		}
		t.pool.add(s)
		t.markActiveLocked()
	}
}

func (t *Table) markActiveLocked() {
	if t.active = true; t.sweeper == nil {
		t.sweeper = time.AfterFunc(spentLife, t.sweep)
	}
}

// reclaimLocked frees one idle block. Spent ones go first but for a few, which
// their readers may be in the middle of.
func (t *Table) reclaimLocked(limit int64) bool {
	from := &t.spent
	if t.spent.bytes <= limit/16 && t.unread.Len() > 0 {
		from = &t.unread
	}
	if from.Len() == 0 {
		return false
	}
	t.removeLocked(from.Front().Value.(*Block))
	return true
}

// sweep removes the blocks that have been idle for long, and runs while there are any.
func (t *Table) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	for from, life := range map[*idleList]time.Duration{&t.spent: spentLife, &t.unread: unreadLife} {
		for from.Len() > 0 && now.Sub(from.Front().Value.(*Block).idledAt) >= life {
			t.removeLocked(from.Front().Value.(*Block))
		}
	}
	limit := t.budget.get(now)
	for t.used > limit && t.reclaimLocked(limit) {
	}
	if !t.active {
		t.pool.trim(0)
	}
	t.claimants.expire(now)
	if t.active || t.used > 0 {
		t.sweeper.Reset(spentLife)
	} else {
		t.sweeper, t.claimants = nil, claimants{}
	}
	t.active = false
}
