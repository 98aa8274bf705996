package store

import (
	"errors"
	"fmt"
	"io/fs"
)

// smallFile is the most blocks that Touch marks one by one.
const smallFile = 8

// Locate says where n blocks of a file lie, from the block first on.
func (s *Store) Locate(f File, first uint32, n int) []Location {
	locations := make([]Location, n)
	s.mu.RLock()
	defer s.mu.RUnlock()
	e := s.reading()
	if r := e.file(f.key()); r != nil {
		for i := range locations {
			locations[i] = e.usableBlock(f, r, first+uint32(i))
		}
	}
	return locations
}

// usableBlock leaves out the old last block of a file that has grown, which is too short.
func (e edit) usableBlock(f File, r *fileRecord, i uint32) Location {
	if l := e.block(r.id, i); l.length == f.BlockLen(i) && e.s.segments[l.segment] != nil {
		return l
	}
	return Location{}
}

// Read fills buffers with the blocks that Locate found from first on. Each must
// have its block's length. Read returns how many of the first buffers it filled.
// If that is not all, the next block has been moved or is lost.
//
// Read goes on to check the later blocks, so that Locate then knows of every one
// that is lost, and the caller needs only one more try.
func (s *Store) Read(f File, first uint32, locations []Location, buffers [][]byte) (filled int) {
	filled = len(locations)
	for i := 0; i < len(locations); {
		n, err := s.readRun(locations[i:], buffers[i:])
		if err != nil {
			s.forget(f, first+uint32(i), locations[i], err)
			filled, n = min(filled, i), 1
		}
		i += n
	}
	return filled
}

// forget drops a block that could not be read, unless it was evicted meanwhile.
func (s *Store) forget(f File, i uint32, l Location, cause error) {
	lost := false
	s.edit(func(e edit) {
		r := e.file(f.key())
		if lost = r != nil && e.block(r.id, i) == l; lost {
			e.setBlock(r, i, Location{})
			e.saveFile(f.key(), r)
		}
	})
	if lost {
		if errors.Is(cause, fs.ErrNotExist) {
			s.filesDeleted.Store(true)
		}
		s.o.Report(fmt.Errorf("cached bytes of %q are lost, and will be fetched again: %w", f.Name, cause))
	}
}

// Use notes that blocks were used again, so that the next eviction copies them forward.
// It reports whether any of them had been so noted before.
func (s *Store) Use(locations []Location) (before bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, l := range locations {
		if g := s.segments[l.segment]; g != nil && g.used.add(l.slot) {
			before = true
		}
	}
	return before
}

// Touch is Use for all that the store has of a file, at any size.
func (s *Store) Touch(f File) {
	if f.Blocks() <= smallFile {
		s.Use(s.Locate(f, 0, int(f.Blocks())))
		return
	}
	s.mu.RLock() // the index may have to read the disk
	r := s.reading().file(f.key())
	s.mu.RUnlock()
	if r != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.opened[r.id] = s.meta.clock
	}
}
