package blocks

import (
	"runtime/metrics"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/store"
)

// slab is how much address space the pool maps at a time: one huge page.
const slab = 2 << 20

// pool keeps the buffers of whole blocks for reuse, since fresh pages cost more
// than the bytes that fill them. They lie outside the Go heap, so they are
// aligned for O_DIRECT and do not raise the garbage collector's goal.
type pool struct {
	free [][]byte // with their pages, last in first out
	bare [][]byte // without
}

// get returns nil if the kernel has no address space to give.
func (p *pool) get() []byte {
	from := &p.free
	if len(p.free) == 0 {
		from = &p.bare
	}
	if len(*from) == 0 {
		mem, err := unix.Mmap(-1, 0, slab, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil
		}
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // one page fault in place of 512; a failure only costs time
		for end := slab; end > 0; end -= store.BlockSize {
			p.bare = append(p.bare, mem[end-store.BlockSize:end:end])
		}
	}
	last := len(*from) - 1
	buffer := (*from)[last]
	*from = (*from)[:last]
	return buffer
}

func (p *pool) put(buffer []byte) { p.free = append(p.free, buffer[:store.BlockSize]) }

// trim gives back the pages of free buffers, until at most keep bytes are left.
func (p *pool) trim(keep int64) {
	for len(p.free) > 0 && int64(len(p.free))*store.BlockSize > keep {
		last := len(p.free) - 1
		_ = unix.Madvise(p.free[last], unix.MADV_DONTNEED) // a failure only costs memory
		p.free, p.bare = p.free[:last], append(p.bare, p.free[last])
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
