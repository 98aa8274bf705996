package fuseconn

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// InflightVersion numbers the layout of the in-flight file, which passes from
// one binary to the next in an upgrade.
const InflightVersion = 1

// The in-flight file is a header followed by slots. It is sparse, and every
// offset is a multiple of the largest page size.
const (
	headerSize = 64 << 10
	slotSize   = MaxWrite + 128<<10
	// maxSlots is far above max_background, so only that many blocked threads
	// can keep a mount from reading its next request.
	maxSlots = 4096

	requestOffset = 16 // after slotState
	// readSize is the least buffer that the kernel accepts, rounded up.
	readSize = MaxWrite + 4096
	// smallRequest holds any request but a WRITE that can succeed.
	smallRequest = 16 << 10

	// fullSlots is how many slots keep all their pages for small requests. It
	// bounds what a crowd of blocked callers costs.
	fullSlots = 16
	// trimAfter is how long an unused slot keeps its pages, at least.
	trimAfter = 500 * time.Millisecond
)

var errNoSlot = errors.New("too many requests are in flight")

// header is the start of the in-flight file.
type header struct {
	version atomic.Uint32
	slots   atomic.Uint32 // how many have ever been used
	paused  atomic.Bool   // set by the keeper: read no more requests
	written atomic.Bool   // a file has been opened for writing, so requests may be large
	initLen atomic.Uint32
	_       uint32
	init    [256]byte // the kernel's INIT, which it sends only once
}

// slotState is the start of a slot. The request follows, then the reply.
//
// A slot is free while its request's length is zero. read(2) itself makes it
// received, so there is no moment at which the kernel has handed over a request
// and the file does not hold it. It is answered once replyLen is set.
type slotState struct {
	replyLen atomic.Uint32
	strikes  atomic.Uint32 // see maxStrikes
}

type slot struct {
	*slotState
	mem []byte

	// Owned by whoever took the slot from the table.
	faulted int // this much of mem is known to be mapped

	// Guarded by inflight.mu.
	unique      uint64 // of the request that is being handled; 0 if none
	interrupted bool
	recent      bool // used since the last trim
}

func (s *slot) header() *fuse.InHeader { return view[fuse.InHeader](s.mem[requestOffset:]) }
func (s *slot) length() *atomic.Uint32 { return view[atomic.Uint32](s.mem[requestOffset:]) }
func (s *slot) buffer() []byte         { return s.mem[requestOffset:][:readSize] }
func (s *slot) request() []byte        { return s.buffer()[:s.length().Load()] }
func (s *slot) replySpace() []byte     { return s.mem[(requestOffset+len(s.request())+7)&^7:] }

// received reports whether the slot holds a request.
func (s *slot) received() bool {
	n := int(s.length().Load())
	return n >= inHeaderSize && n <= readSize
}

func (s *slot) clear() {
	s.length().Store(0)
	s.replyLen.Store(0)
	s.strikes.Store(0)
}

// fault maps the first n bytes. The kernel fails a request with EIO if it has to
// fault in the buffer of a process that is being killed.
func (s *slot) fault(n int) {
	if n <= s.faulted {
		return
	}
	if unix.Madvise(s.mem[:n], unix.MADV_POPULATE_WRITE) != nil { // before Linux 5.14
		for off := 0; off < n; off += os.Getpagesize() {
			view[atomic.Uint32](s.mem[off:]).Add(0)
		}
	}
	s.faulted = n
}

// shrink gives back the pages after the first n bytes.
func (s *slot) shrink(n int) {
	page := os.Getpagesize()
	_ = unix.Madvise(s.mem[(n+page-1)/page*page:], unix.MADV_REMOVE) // a failure only costs memory
	s.faulted = min(s.faulted, n)
}

// inflight is one process's mapping of the in-flight file.
type inflight struct {
	*header
	file *os.File
	head []byte

	mu   sync.Mutex
	all  []*slot
	free []*slot     // last in, first out, so that few slots need pages
	trim *time.Timer // nil while no free slot has pages
}

// NewInflight makes the memory file that holds a connection's requests from
// the moment they are read until they are answered.
func NewInflight() (*os.File, error) {
	fd, err := unix.MemfdCreate("blobfused-inflight", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the in-flight file: %w", err)
	}
	f := os.NewFile(uintptr(fd), "inflight")
	version := uint32(InflightVersion)
	_, err = f.WriteAt(bytesOf(&version), 0)
	if err = errors.Join(err, f.Truncate(headerSize+maxSlots*slotSize)); err != nil {
		_ = f.Close()
		return nil, fmt.Errorf("create the in-flight file: %w", err)
	}
	return f, nil
}

// mapInflight maps the header and every slot that has been used.
func mapInflight(f *os.File) (*inflight, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() != headerSize+maxSlots*slotSize {
		return nil, fmt.Errorf("the in-flight file has the wrong size, %d bytes", info.Size())
	}
	t := &inflight{file: f}
	if t.head, err = t.mmap(0, headerSize); err != nil {
		return nil, err
	}
	t.header = view[header](t.head)
	switch {
	case t.version.Load() != InflightVersion:
		err = fmt.Errorf("the in-flight file has version %d, not %d", t.version.Load(), InflightVersion)
	case t.slots.Load() > maxSlots || int(t.initLen.Load()) > len(t.init):
		err = errors.New("the in-flight file is damaged")
	}
	for err == nil && len(t.all) < int(t.slots.Load()) {
		_, err = t.mapSlot()
	}
	if err != nil {
		t.unmap()
		return nil, err
	}
	return t, nil
}

func (t *inflight) mmap(offset int64, size int) (mem []byte, err error) {
	raw, err := t.file.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) {
		mem, err = unix.Mmap(int(fd), offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	})
	if err = errors.Join(closed, err); err != nil {
		return nil, fmt.Errorf("map the in-flight file: %w", err)
	}
	return mem, nil
}

func (t *inflight) mapSlot() (*slot, error) {
	mem, err := t.mmap(headerSize+int64(len(t.all))*slotSize, slotSize)
	if err != nil {
		return nil, err
	}
	s := &slot{slotState: view[slotState](mem), mem: mem}
	t.all = append(t.all, s)
	return s, nil
}

func (t *inflight) unmap() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.trim != nil {
		t.trim.Stop()
	}
	for _, s := range t.all {
		_ = unix.Munmap(s.mem)
	}
	t.all, t.free = nil, nil
	_ = unix.Munmap(t.head)
}

// take returns a free slot.
func (t *inflight) take() (*slot, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := len(t.free) - 1; n >= 0 {
		s := t.free[n]
		t.free = t.free[:n]
		return s, nil
	}
	if len(t.all) == maxSlots {
		return nil, errNoSlot
	}
	s, err := t.mapSlot()
	t.slots.Store(uint32(len(t.all)))
	return s, err
}

// begin makes a received request findable by an interrupt, and reports whether
// many others are in flight.
func (t *inflight) begin(s *slot) (crowded bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.unique, s.interrupted = s.header().Unique, false
	return len(t.all)-len(t.free) > fullSlots
}

// release frees a slot.
func (t *inflight) release(s *slot) {
	s.clear()
	s.faulted = max(s.faulted, 1)
	t.putBack(s)
}

// putBack returns a slot that is already clear.
func (t *inflight) putBack(s *slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.unique, s.recent = 0, true
	t.free = append(t.free, s)
	if t.trim == nil {
		t.trim = time.AfterFunc(trimAfter, t.trimIdle)
	}
}

// trimIdle gives back the pages of slots that have not been used since its last run.
func (t *inflight) trimIdle() {
	t.mu.Lock()
	defer t.mu.Unlock()
	again := false
	for _, s := range t.free {
		if s.recent {
			s.recent, again = false, true
		} else if s.faulted > 0 {
			s.shrink(0)
		}
	}
	if again {
		t.trim.Reset(trimAfter)
	} else {
		t.trim = nil
	}
}
