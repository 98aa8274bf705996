package store

import (
	"fmt"
	"hash/crc32"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/span"
)

// Source is a local file that holds a range of a File, from its first byte on.
type Source struct {
	Folder *folder.Folder // on the store's file system
	Name   string
	File   File
	Span   span.Span
	Sum    uint32 // the CRC-32C of the range
	// Blocks, if they cover the range, spare the store from reading the file.
	Blocks BlockSums
	// Credential may read all of File. It may be empty.
	Credential string
}

// BlockSums are the checksums of the blocks of some bytes. Copies share memory, so
// only the latest may take in more; the others then keep their values.
type BlockSums struct {
	whole  []uint32
	last   uint32 // of the bytes after those blocks
	length int64
}

// Add takes in the next bytes.
func (s *BlockSums) Add(p []byte) {
	for len(p) > 0 {
		n := min(int64(len(p)), BlockSize-s.length%BlockSize)
		s.last, s.length, p = crc32.Update(s.last, castagnoli, p[:n]), s.length+n, p[n:]
		if s.length%BlockSize == 0 {
			s.whole, s.last = append(s.whole, s.last), 0
		}
	}
}

func (s *BlockSums) of(i uint32) uint32 {
	if int(i) < len(s.whole) {
		return s.whole[i]
	}
	return s.last
}

// adoption is a Source whose file has been moved into the store as a segment, and
// whose blocks are not yet in the index.
type adoption struct {
	segment *segment
	span    span.Span
	sum     uint32
	blocks  BlockSums
	changed span.Set // what Carry has since made stale; guarded by Store.mu
}

// blocksIn returns the blocks of f that lie wholly in s.
func blocksIn(f File, s span.Span) (first, end uint32) {
	first, end = uint32((s.Start+BlockSize-1)/BlockSize), uint32(s.End/BlockSize)
	if s.End >= f.Size {
		end = f.Blocks()
	}
	return first, end
}

// Adopt moves a file into the store, without copying it or asking for room. It
// returns false if it leaves the file where it is.
func (s *Store) Adopt(g Source) bool {
	first, end := blocksIn(g.File, g.Span)
	if first >= end || end-first >= maxSlots || g.Span.End > g.File.Size {
		return false
	}
	s.mu.Lock()
	adopted := s.newSegmentLocked()
	s.mu.Unlock()
	if g.Folder.Move(g.Name, s.dir, adopted.name()) != nil {
		return false
	}
	adopted.size = (g.Span.Len() + sector - 1) / sector * sector
	j := &job{
		Block:    Block{File: g.File, Credential: g.Credential, Done: func(error) {}},
		adoption: &adoption{segment: adopted, span: g.Span, sum: g.Sum, blocks: g.Blocks},
	}
	s.edit(func(e edit) {
		if s.pushLocked(j) { // else the next Open deletes the file
			s.setAwaitedLocked(j, true)
			e.enqueue(adopted, probation)
			s.meta.clock += adopted.size
		}
	})
	return true
}

// indexAdopted enters an adopted file's blocks in the index. A small one is copied to
// a shared segment, so that it costs no inode.
func (s *Store) indexAdopted(j *job) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.repair()
	g := j.adoption
	s.mu.RLock()
	f, evicted := j.File, s.segments[g.segment.id] == nil
	s.mu.RUnlock()
	if evicted {
		return nil
	}
	first, locations, blocks, err := s.readAdopted(f, g)
	if err == nil {
		err = s.currentIndex().Throttle()
	}
	if err == nil && blocks != nil {
		locations, err = s.append(probation, blocks, false)
	}
	if err == nil {
		s.edit(func(e edit) {
			for n, l := range locations {
				i := first + uint32(n)
				if !g.changed.Overlaps(int64(i)*BlockSize, int64(i)*BlockSize+l.length) {
					e.record(j, i, l)
				}
			}
		})
	}
	if err != nil || blocks != nil {
		s.discard(g.segment)
	}
	return err
}

// readAdopted returns the locations of an adopted file's whole blocks and, if it is small, the
// blocks too. A large one is read only if its writer could not give their checksums.
func (s *Store) readAdopted(f File, g *adoption) (first uint32, locations []Location, blocks []payload, err error) {
	first, end := blocksIn(f, g.span)
	locate := func(i, sum uint32) {
		start := int64(i) * BlockSize
		locations = append(locations, Location{
			segment: g.segment.id, slot: i - first, offset: start - g.span.Start, length: min(BlockSize, g.span.End-start), sum: sum,
		})
	}
	small := g.span.Len() < 4*minSegment
	if !small && g.blocks.length == g.span.Len() && g.span.Start%BlockSize == 0 {
		for i := first; i < end; i++ {
			locate(i, g.blocks.of(i-first))
		}
		return first, locations, nil, nil
	}
	buffer := make([]byte, min(BlockSize, g.span.Len()))
	var sum uint32
	err = s.dir.With(g.segment.name(), unix.O_RDONLY, func(file folder.File) error {
		for off := g.span.Start; off < g.span.End; {
			i := uint32(off / BlockSize)
			p := buffer[:min(g.span.End, int64(i+1)*BlockSize)-off]
			if err := file.Fill(p, off-g.span.Start); err != nil {
				return err
			}
			sum = crc32.Update(sum, castagnoli, p)
			if i >= first && i < end {
				locate(i, crc32.Checksum(p, castagnoli))
				if small {
					blocks = append(blocks, newPayload(append([]byte(nil), p...)))
				}
			}
			off += int64(len(p))
		}
		return nil
	})
	if err == nil && sum != g.sum {
		err = fmt.Errorf("the local copy of %q: %w", f.Name, errChecksum)
	}
	return first, locations, blocks, err
}
