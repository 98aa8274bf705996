package blocks

import (
	"runtime/metrics"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/store"
)

// hugePage is how much the pool maps at a time. Huge pages make direct I/O and
// replies to the kernel cheaper, which saves a stream about a fifth of its time.
const hugePage = 2 << 20

// slab is a mapping that holds one huge page of buffers.
type slab struct{ mapping, page []byte }

// newSlab returns nil if the kernel has no address space to give. It faults the
// page in, as downloads that touched it together would each clear a huge page.
func newSlab() *slab {
	// Kernels before 6.7 do not align a mapping, so this one has room to spare.
	mapping, err := unix.Mmap(-1, 0, 2*hugePage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	}
	page := mapping[-uintptr(unsafe.Pointer(&mapping[0]))%hugePage:][:hugePage]
	// A failure of either only costs time.
	_ = unix.Madvise(mapping, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(page, unix.MADV_POPULATE_WRITE)
	return &slab{mapping, page}
}

// buffer is the memory of one whole block.
type buffer struct {
	data []byte
	slab *slab
}

// pool keeps the buffers of whole blocks for reuse, since fresh pages cost more
// than the bytes that fill them. They lie outside the Go heap, so they are
// aligned for O_DIRECT and do not raise the garbage collector's goal.
type pool struct {
	free []buffer           // with their pages, last in first out
	bare map[*slab][][]byte // without
}

func (p *pool) empty() bool { return len(p.free) == 0 && len(p.bare) == 0 }

func (p *pool) freeBytes() int64 { return int64(len(p.free)) * store.BlockSize }

func (p *pool) add(s *slab) {
	for end := hugePage; end > 0; end -= store.BlockSize {
		p.put(buffer{s.page[end-store.BlockSize : end : end], s})
	}
}

// get returns a zero buffer if the pool is empty.
func (p *pool) get() (b buffer) {
	if last := len(p.free) - 1; last >= 0 {
		b, p.free = p.free[last], p.free[:last]
		return b
	}
	for s, bare := range p.bare {
		if p.bare[s] = bare[1:]; len(bare) == 1 {
			delete(p.bare, s)
			_ = unix.Madvise(s.mapping, unix.MADV_HUGEPAGE) // the kernel may join its pages again
		}
		return buffer{bare[0], s}
	}
	return buffer{}
}

func (p *pool) put(b buffer) { p.free = append(p.free, buffer{b.data[:store.BlockSize], b.slab}) }

// trim gives back the pages of free buffers, until at most keep bytes are left.
// That splits a huge page, so a slab with no pages left is unmapped, not used again.
func (p *pool) trim(keep int64) {
	for p.freeBytes() > max(keep, 0) {
		b := p.get()
		// A failure of any call only costs memory.
		if bare := append(p.bare[b.slab], b.data); len(bare) < hugePage/store.BlockSize {
			if len(bare) == 1 {
				_ = unix.Madvise(b.slab.mapping, unix.MADV_NOHUGEPAGE) // or khugepaged would fill the gaps
			}
			_ = unix.Madvise(b.data, unix.MADV_DONTNEED)
			p.bare[b.slab] = bare
		} else {
			_ = unix.Munmap(b.slab.mapping)
			delete(p.bare, b.slab)
		}
	}
}

// smallStep is the unit of the buffers on the Go heap, which hold short blocks.
const smallStep = 1 << 10

// small keeps those for reuse, by size. They would be much of a small file's garbage.
var small [store.BlockSize/smallStep + 1]sync.Pool

func smallSize(n int64) int64 { return (n + smallStep - 1) / smallStep * smallStep }

func getSmall(n int64) []byte {
	if buffer, ok := small[smallSize(n)/smallStep].Get().(*[]byte); ok {
		return *buffer
	}
	return make([]byte, smallSize(n))
}

func putSmall(buffer []byte) { small[cap(buffer)/smallStep].Put(&buffer) }

// budget says how much memory the blocks may take: half of the process's, or
// what the Go heap leaves if that is less.
type budget struct {
	memory  int64
	heap    func() int64
	limit   int64
	checked time.Time
}

func (b *budget) get(now time.Time) int64 {
	if now.Sub(b.checked) >= 50*time.Millisecond {
		// An eighth is left for the program and for the kernel's requests.
		b.limit, b.checked = min(max(b.memory*7/8-b.heap(), b.memory/8), b.memory/2), now
	}
	return b.limit
}

// goMemory is what the Go runtime holds of the machine's memory.
func goMemory() int64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() - samples[1].Value.Uint64())
}
