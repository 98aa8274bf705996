package store

import (
	"container/list"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
)

const (
	// A segment is a thirty-second of the store, so that evicting one loses little.
	minSegment = 256 << 10
	maxSegment = 64 << 20
	// fullSlots ends a segment of small blocks, so that evicting it is quick.
	fullSlots = 8192
	// maxSlots is above the blocks of any segment, also of one that was adopted.
	maxSlots = 1 << 16
	// sector is the alignment that O_DIRECT needs on any disk.
	sector = 4096
)

// The queues. New blocks are on probation, and those that were copied forward are protected.
const (
	probation = iota
	protected
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// segment is one file of blocks. Store.mu guards all of it but used.
type segment struct {
	id      uint64
	queue   int
	queued  int64 // the store's clock when it joined its queue
	size    int64
	slots   uint32  // how many blocks this process has appended
	used    slotSet // the slots that have been read since it joined its queue
	element *list.Element
}

func (g *segment) name() string { return fmt.Sprintf("%012x", g.id) }

func parseSegment(key string, value []byte) *segment {
	var n [2]uint64
	id, isSegment := strings.CutPrefix(key, segmentKeys)
	if _, ok := decode(value, n[:]); !ok || !isSegment || len(id) != 8 || n[0] > protected {
		return nil
	}
	return &segment{id: order.Uint64([]byte(id)), queue: int(n[0]), queued: int64(n[1])}
}

// slotSet has a lock of its own, so that readers can add to it while they share Store.mu.
type slotSet struct {
	mu   sync.Mutex
	bits []uint64
}

// add reports whether the set already had the slot.
func (s *slotSet) add(slot uint32) (had bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if missing := int(slot/64) + 1 - len(s.bits); missing > 0 {
		s.bits = append(s.bits, make([]uint64, missing)...)
	}
	had = s.bits[slot/64]&(1<<(slot%64)) != 0
	s.bits[slot/64] |= 1 << (slot % 64)
	return had
}

func (s *slotSet) has(slot uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int(slot/64) < len(s.bits) && s.bits[slot/64]&(1<<(slot%64)) != 0
}

func (s *slotSet) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bits = nil
}

func (s *Store) linkLocked(g *segment) {
	q := &s.queues[g.queue]
	s.segments[g.id], g.element = g, q.list.PushBack(g)
	q.bytes += g.size
}

func (s *Store) unlinkLocked(g *segment) {
	if s.segments[g.id] != g {
		return
	}
	q := &s.queues[g.queue]
	delete(s.segments, g.id)
	q.list.Remove(g.element)
	q.bytes -= g.size
	if q.head == g {
		q.head = nil
	}
}

// enqueue puts a segment at the end of a queue.
func (e edit) enqueue(g *segment, queue int) {
	e.s.unlinkLocked(g)
	g.queue, g.queued = queue, e.s.meta.clock
	e.s.linkLocked(g)
	e.changes[numberKey(segmentKeys, g.id)] = encode(nil, uint64(g.queue), uint64(g.queued))
}

func (s *Store) newSegmentLocked() *segment {
	s.meta.nextSegment++
	return &segment{id: s.meta.nextSegment - 1}
}

func (s *Store) segmentSizeLocked() int64 {
	return min(max((s.queues[probation].bytes+s.queues[protected].bytes)/32, minSegment), maxSegment)
}

// payload is a block's bytes, with their checksum.
type payload struct {
	data []byte
	sum  uint32
}

func newPayload(data []byte) payload { return payload{data, crc32.Checksum(data, castagnoli)} }

// append writes blocks to a queue's newest segments, and returns the locations
// of as many as it wrote. The caller holds Store.writing.
func (s *Store) append(queue int, blocks []payload, direct bool) (locations []Location, err error) {
	for len(blocks) > 0 && err == nil {
		var written []Location
		written, err = s.appendRun(queue, blocks, direct)
		locations, blocks = append(locations, written...), blocks[len(written):]
	}
	return locations, err
}

func aligned(p []byte) bool {
	return len(p)%sector == 0 && uintptr(unsafe.Pointer(&p[0]))%sector == 0
}

// appendRun writes the first blocks with one system call. Whole blocks go past
// the page cache if direct is set, since filling fresh pages costs more CPU than
// the download does.
func (s *Store) appendRun(queue int, blocks []payload, direct bool) ([]Location, error) {
	goesDirect := func(p []byte) bool { return direct && !s.buffered && len(p) == BlockSize && aligned(p) }
	flags := unix.O_WRONLY
	s.mu.Lock()
	g, full := s.queues[queue].head, s.segmentSizeLocked()
	if g == nil || g.size >= full || g.slots >= fullSlots {
		g, flags = s.newSegmentLocked(), flags|unix.O_CREAT|unix.O_TRUNC
		s.editLocked(func(e edit) { e.enqueue(g, queue) })
		s.queues[queue].head = g
	}
	next := Location{segment: g.id, slot: g.slots, offset: g.size, direct: goesDirect(blocks[0].data)}
	s.mu.Unlock()

	if next.direct {
		next.offset = (next.offset + sector - 1) / sector * sector
	}
	var run []Location
	var buffers [][]byte
	for _, p := range blocks {
		if len(run) > 0 && (goesDirect(p.data) != next.direct || next.offset >= full || len(run) == maxVector) {
			break
		}
		next.length, next.sum = int64(len(p.data)), p.sum
		run, buffers = append(run, next), append(buffers, p.data)
		next.slot, next.offset = next.slot+1, next.offset+next.length
	}
	err := s.dir.With(g.name(), flags, func(f folder.File) error {
		return transfer(unix.Pwritev, f, buffers, run[0].offset, next.direct)
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	// After an error the file may have grown by any part of the run.
	s.queues[queue].bytes += next.offset - g.size
	s.meta.clock += next.offset - g.size
	g.size, g.slots = next.offset, next.slot
	if err == nil {
		return run, nil
	}
	s.queues[queue].head = nil
	if next.direct && errors.Is(err, unix.EINVAL) {
		s.buffered = true
		return nil, nil
	}
	return nil, err
}

// maxVector is the kernel's limit on the buffers of one call.
const maxVector = 1024

// transfer reads or writes all of the buffers, from off on.
func transfer(call func(int, [][]byte, int64) (int, error), f folder.File, buffers [][]byte, off int64, direct bool) error {
	if direct {
		if _, err := unix.FcntlInt(uintptr(f), unix.F_SETFL, unix.O_DIRECT); err != nil {
			return err
		}
	}
	for buffers = slices.Clone(buffers); len(buffers) > 0; {
		n, err := call(int(f), buffers, off)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case n == 0:
			return io.ErrUnexpectedEOF
		}
		for off += int64(n); len(buffers) > 0 && n >= len(buffers[0]); buffers = buffers[1:] {
			n -= len(buffers[0])
		}
		if n > 0 {
			buffers[0] = buffers[0][n:]
		}
	}
	return nil
}

var errChecksum = errors.New("the checksum is wrong")

// readRun fills the first buffers, whose blocks lie one after another, with one
// system call. It returns how many it filled, or the error of the first.
func (s *Store) readRun(locations []Location, buffers [][]byte) (int, error) {
	first, n := locations[0], 1
	direct := first.direct && aligned(buffers[0])
	for ; n < min(len(locations), maxVector); n++ {
		l, before := locations[n], locations[n-1]
		if l.segment != first.segment || l.offset != before.offset+before.length || (l.direct && aligned(buffers[n])) != direct {
			break
		}
	}
	err := s.dir.With((&segment{id: first.segment}).name(), unix.O_RDONLY, func(f folder.File) error {
		if n == 1 && first.length < folder.Neighbourhood {
			return f.FillNear(buffers[0], first.offset)
		}
		return transfer(unix.Preadv, f, buffers[:n], first.offset, direct)
	})
	if err != nil && n > 1 {
		return s.readRun(locations[:1], buffers)
	} else if err != nil {
		return 0, err
	}
	for i, l := range locations[:n] {
		if crc32.Checksum(buffers[i], castagnoli) == l.sum {
			continue
		} else if i == 0 {
			return 0, errChecksum
		}
		return i, nil
	}
	return n, nil
}
