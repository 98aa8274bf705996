package store

import (
	"maps"
	"slices"
)

const (
	// protectedFor is how long a protected segment may go unused, in multiples of
	// the store's size that are written meanwhile.
	protectedFor = 4
	// smallIndex is the size up to which an index is not worth deleting for its room.
	smallIndex = 512 << 10
)

// EvictTo deletes segments until the store holds at most size bytes, and says
// whether it does. Pinned files stay, and so do those that a Hold keeps.
func (s *Store) EvictTo(size int64) bool {
	if s.Size() <= size {
		return true
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	state := s.evictionState()
	if state == s.stuck {
		return s.Size() <= size
	}
	// Blocks that were used again survive one eviction, so they may need a second
	// visit. Pinned ones always survive, so the visits must be bounded.
	visits := 3 * state.segments
	for ; visits > 0 && s.Size() > size; visits-- {
		g := s.victim()
		if g == nil {
			break
		}
		s.evict(g, func(o occupant) bool { return o.kept || o.used })
	}
	if s.indexCrowdsOutBlocks() {
		s.reset(nil)
	}
	if s.Size() <= size {
		return true
	}
	s.stuck = s.evictionState()
	return false
}

// indexCrowdsOutBlocks says whether the index takes most of the store, and may be
// deleted. bbolt never shrinks its file. So after very many tiny files, or once
// the limit is lowered, only starting again gives that room back.
func (s *Store) indexCrowdsOutBlocks() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	blocks := s.queues[probation].bytes + s.queues[protected].bytes
	needed := s.meta.pinned > 0 || len(s.holds) > 0 && blocks > 0
	return !needed && s.index.Size() > max(smallIndex, 3*blocks)
}

// evictionState changes whenever there may be something new to evict.
type evictionState struct {
	clock, kept, index int64
	holds, segments    int
}

func (s *Store) evictionState() evictionState {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return evictionState{s.meta.clock, s.keptLocked(), s.index.Size(), len(s.holds), len(s.segments)}
}

// EvictAllTo is EvictTo for a disk that must have the room: as a last resort it
// evicts pinned files too. They stay pinned, and are kept again once they are read.
func (s *Store) EvictAllTo(size int64) bool {
	if s.EvictTo(size) {
		return true
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	for g := s.victim(); g != nil && s.Size() > size; g = s.victim() {
		s.remove(g)
	}
	return s.Size() <= size
}

// victim returns the oldest segment on probation, so that a scan evicts only
// itself. Protected ones go first if they take more than half of what is not
// pinned, or have long been unused.
func (s *Store) victim() *segment {
	s.mu.RLock()
	defer s.mu.RUnlock()
	fresh, old := &s.queues[probation], &s.queues[protected]
	if old.list.Len() > 0 {
		oldest := old.list.Front().Value.(*segment)
		aged := s.meta.clock-oldest.queued > protectedFor*(fresh.bytes+old.bytes)
		if fresh.list.Len() == 0 || aged || old.bytes-s.keptLocked() > fresh.bytes {
			return oldest
		}
	}
	if fresh.list.Len() == 0 {
		return nil
	}
	return fresh.list.Front().Value.(*segment)
}

// occupant is a block that lies in a segment.
type occupant struct {
	file       uint64
	index      uint32
	location   Location
	kept, used bool // its file is pinned or held; it was used since the segment joined its queue
}

// occupants returns the blocks of a segment that still belong to a file.
func (s *Store) occupants(g *segment) (all []occupant) {
	s.currentIndex().Scan(numberKey(slotKeys, g.id), "", func(key string, value []byte) bool {
		_, slot, _ := parsePair(slotKeys, key)
		id, i, ok := parsePair(blockKeys, string(value))
		if !ok {
			return true
		}
		s.mu.RLock()
		defer s.mu.RUnlock()
		e := s.reading()
		l := e.block(id, i)
		if _, r := e.fileByID(id); r != nil && l.segment == g.id && l.slot == slot {
			all = append(all, occupant{id, i, l, r.pinned || s.heldLocked(r), g.used.has(slot) || s.opened[id] > g.queued})
		}
		return true
	})
	return all
}

// evict deletes a segment, after copying forward the blocks that survive. If
// nearly all do, the segment itself moves to the end of the protected queue.
// The caller holds Store.writing.
func (s *Store) evict(g *segment, survives func(occupant) bool) {
	survivors := slices.DeleteFunc(s.occupants(g), func(o occupant) bool { return !survives(o) })
	var bytes int64
	for _, o := range survivors {
		bytes += o.location.length
	}
	s.mu.Lock()
	if q := &s.queues[g.queue]; q.head == g {
		q.head = nil
	}
	worthCopying := bytes < g.size-g.size/32
	s.mu.Unlock()
	if len(survivors) == 0 {
		s.remove(g)
		return
	}
	if worthCopying {
		err := s.copyForward(survivors)
		kept := slices.ContainsFunc(survivors, func(o occupant) bool { return o.kept })
		if err == nil && kept {
			// Or a kill would leave the index naming the deleted segment. A full disk can
			// fail this, and needs the room all the more.
			_ = s.currentIndex().Commit()
		}
		if err == nil || !kept {
			s.remove(g)
			return
		}
	}
	s.edit(func(e edit) {
		g.used.clear()
		e.enqueue(g, protected)
	})
}

// copyForward moves blocks to the protected queue. One that cannot be read is left behind.
func (s *Store) copyForward(survivors []occupant) error {
	const batch = 16
	buffer := make([]byte, batch*BlockSize) // which, being large, is aligned
	for part := range slices.Chunk(survivors, batch) {
		var moved []occupant
		var blocks []payload
		for i, o := range part {
			p := [][]byte{buffer[i*BlockSize:][:o.location.length]}
			if _, err := s.readRun([]Location{o.location}, p); err == nil {
				moved, blocks = append(moved, o), append(blocks, payload{p[0], o.location.sum})
			}
		}
		locations, err := s.append(protected, blocks, true)
		s.edit(func(e edit) {
			for i, l := range locations {
				o := moved[i]
				if _, r := e.fileByID(o.file); r != nil && e.block(o.file, o.index) == o.location {
					e.setBlock(r, o.index, l)
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// remove deletes a segment and all that is left in it. The caller holds Store.writing.
func (s *Store) remove(g *segment) {
	x := s.currentIndex()
	x.Scan(numberKey(slotKeys, g.id), "", func(slotKey string, blockKey []byte) bool {
		s.edit(func(e edit) {
			e.changes[slotKey] = nil
			id, i, ok := parsePair(blockKeys, string(blockKey))
			if !ok || e.block(id, i).segment != g.id {
				return
			}
			key, r := e.fileByID(id)
			if r == nil {
				e.changes[string(blockKey)] = nil
				return
			}
			e.setBlock(r, i, Location{})
			e.saveFile(key, r)
		})
		return true
	})
	s.discard(g)
	_ = x.Throttle() // the commit that follows in the background reports a failure
}

// discard deletes a segment of which the index has no block.
func (s *Store) discard(g *segment) {
	s.edit(func(e edit) {
		s.unlinkLocked(g)
		e.changes[numberKey(segmentKeys, g.id)] = nil
		if g.id%32 == 0 {
			s.forgetOldOpensLocked()
		}
	})
	s.dir.Remove(g.name())
}

// forgetOldOpensLocked bounds Store.opened. An open protects only the segments that
// were queued before it, so one that is older than all of them has no effect.
func (s *Store) forgetOldOpensLocked() {
	oldest := s.meta.clock
	for i := range s.queues {
		if first := s.queues[i].list.Front(); first != nil {
			oldest = min(oldest, first.Value.(*segment).queued)
		}
	}
	maps.DeleteFunc(s.opened, func(_ uint64, at int64) bool { return at <= oldest })
}
