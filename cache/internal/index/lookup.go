package index

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
)

// This file finds one key with pread(2). bbolt would read its mapping, where the kernel
// maps 64 KiB for each page, and all of that counts as the worker's memory. With a
// million files, mapping and unmapping took a quarter of a shuffled reader's CPU.

// The layout of a page in version 2 of bbolt's format, the only one that it opens. A
// header (ID, flags, count of elements, count of further pages) is followed by the
// elements. Each says where its key lies, counted from the element itself.
const (
	pageHeader  = 16
	elementSize = 16 // branch: position, key length, child; leaf: flags, position, key length, value length
	branchFlag  = 1
	leafFlag    = 2

	// These two stop a damaged page from costing much.
	maxDepth        = 32
	maxFurtherPages = 4096
)

// maxBranchBytes holds the branch pages for a million files, so that a lookup reads only
// a leaf. In a larger tree it holds the upper ones, which are met first.
const maxBranchBytes = 5 << 20

var native = binary.NativeEndian

var pageBuffers = sync.Pool{New: func() any { return new([]byte) }}

// tree is the index as one commit left it. It needs no transaction: commit N+1 frees
// pages of tree N, but only commit N+2 can overwrite them, and file.update waits for
// the readers of tree N before it lets N+2 begin.
type tree struct {
	read     func(p []byte, off int64) error
	pageSize int
	root     uint64
	readers  sync.WaitGroup

	top         atomic.Pointer[branch]
	branchBytes atomic.Int64
}

// branch is a page that is no leaf, kept in memory.
type branch struct {
	treePage
	children []atomic.Pointer[branch] // by element; nil for a page that is not kept
}

// lookup returns a key's value, or nil. Like bbolt, it panics on a damaged page.
func (t *tree) lookup(key []byte) []byte {
	buffer := pageBuffers.Get().(*[]byte)
	defer pageBuffers.Put(buffer)
	id, place := t.root, &t.top
	for range maxDepth {
		p, children := t.page(id, place, buffer)
		// The last element that does not sort after the key.
		i := sort.Search(p.count(), func(i int) bool { return bytes.Compare(p.key(i), key) > 0 }) - 1
		switch {
		case p.flags() == branchFlag:
			if id, place = native.Uint64(p.element(max(i, 0))[8:]), nil; children != nil {
				place = &children[max(i, 0)]
			}
		case i >= 0 && bytes.Equal(p.key(i), key):
			return unseal(key, p.value(i))
		default:
			return nil
		}
	}
	panic("its pages form a loop")
}

type treePage []byte

// page returns a page from its place in memory, or reads it into buffer. place is nil
// unless the page's parent is kept. The second result is the places of a kept page's children.
func (t *tree) page(id uint64, place *atomic.Pointer[branch], buffer *[]byte) (treePage, []atomic.Pointer[branch]) {
	if place == nil {
		return t.readPage(id, buffer), nil
	}
	if b := place.Load(); b != nil {
		return b.treePage, b.children
	}
	p := t.readPage(id, buffer)
	if p.flags() != branchFlag || t.branchBytes.Load() >= maxBranchBytes {
		return p, nil
	}
	if place.CompareAndSwap(nil, &branch{slices.Clip(slices.Clone(p)), make([]atomic.Pointer[branch], p.count())}) {
		t.branchBytes.Add(int64(len(p) + 8*p.count()))
	}
	return p, place.Load().children
}

func (t *tree) readPage(id uint64, buffer *[]byte) treePage {
	read := func(pages int) treePage {
		*buffer = slices.Grow((*buffer)[:0], pages*t.pageSize)[:pages*t.pageSize]
		if err := t.read(*buffer, int64(id)*int64(t.pageSize)); err != nil {
			panic(err)
		}
		return slices.Clip(*buffer)
	}
	p := read(1)
	further := int(native.Uint32(p[12:]))
	if native.Uint64(p) != id || p.flags() != branchFlag && p.flags() != leafFlag || further > maxFurtherPages {
		panic("a page has a wrong header")
	}
	if further > 0 {
		return read(1 + further)
	}
	return p
}

func (p treePage) flags() uint16 { return native.Uint16(p[8:]) }

func (p treePage) count() int { return int(native.Uint16(p[10:])) }

func (p treePage) element(i int) []byte { return p[pageHeader+i*elementSize:] }

func (p treePage) key(i int) []byte {
	e, fields := p.element(i), p.element(i)
	if p.flags() == leafFlag {
		fields = e[4:]
	}
	return e[native.Uint32(fields):][:native.Uint32(fields[4:])]
}

// value is for a leaf, where it follows the key.
func (p treePage) value(i int) []byte {
	e := p.element(i)
	return e[native.Uint32(e[4:]):][native.Uint32(e[8:]):][:native.Uint32(e[12:])]
}
