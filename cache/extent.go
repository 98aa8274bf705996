package cache

import (
	"container/list"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"slices"
	"sort"
	"strconv"
	"strings"
	"sync"

	"blobfused/azure"
	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/journal"
	"blobfused/cache/internal/span"
)

type versionKey [16]byte

func keyOf(b *azure.Blob) versionKey {
	sum := sha256.Sum256([]byte(b.ETag + "\x00" + strconv.FormatInt(b.Size, 10) + "\x00" + b.Name))
	return versionKey(sum[:16])
}

// version is what the cache holds of one version of a blob. Container.mu guards it.
type version struct {
	key     versionKey
	extents []*extent // in order, none overlapping
	readers []string  // the credentials that have been allowed to read the blob
}

// extent is a range of a version, in a file of its own. Container.mu guards it.
type extent struct {
	span.Span
	version *version // nil once removed
	file    string
	sum     uint32

	element  *list.Element // in Container.lru; nil during the download
	download *download     // nil after it

	// A file from an earlier worker may have been torn by a power loss.
	verify  sync.Once
	suspect bool
}

func (e *extent) fileName() string {
	return fmt.Sprintf("%x-%x-%x-%x", e.version.key[:], e.Start, e.Len(), e.sum)
}

func parseExtent(name string) (key versionKey, e *extent, ok bool) {
	parts := strings.Split(name, "-")
	if len(parts) != 4 || len(parts[0]) != 2*len(key) {
		return key, nil, false
	}
	_, err0 := hex.Decode(key[:], []byte(parts[0]))
	start, err1 := strconv.ParseUint(parts[1], 16, 60)
	size, err2 := strconv.ParseUint(parts[2], 16, 40)
	sum, err3 := strconv.ParseUint(parts[3], 16, 32)
	e = &extent{Span: span.Span{Start: int64(start), End: int64(start + size)}, file: name, sum: uint32(sum), suspect: true}
	return key, e, err0 == nil && err1 == nil && err2 == nil && err3 == nil && size > 0
}

func (c *Container) loadExtents() error {
	names, err := c.clean.Names()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range names {
		key, e, ok := parseExtent(name)
		if !ok || !c.insertLocked(key, e) {
			c.clean.Remove(name)
			continue
		}
		e.element = c.lru.PushBack(e)
		c.accountLocked(pages(e.Len()), 1)
	}
	return err
}

// after returns the index of the first extent that ends after off.
func (v *version) after(off int64) int {
	return sort.Search(len(v.extents), func(i int) bool { return v.extents[i].End > off })
}

// at returns the extent that holds off or, if none does, where the gap ends.
func (v *version) at(off, limit int64) (e *extent, gapEnd int64) {
	if v != nil {
		if i := v.after(off); i < len(v.extents) {
			if e = v.extents[i]; e.Start <= off {
				return e, off
			}
			return nil, min(e.Start, limit)
		}
	}
	return nil, limit
}

func (v *version) allows(identity string) bool {
	return v != nil && slices.Contains(v.readers, identity)
}

func (v *version) allow(identity string) {
	if v != nil && !v.allows(identity) {
		v.readers = append(v.readers, identity)
	}
}

// insertLocked adds e to the index unless it would overlap another extent.
func (c *Container) insertLocked(key versionKey, e *extent) bool {
	v := c.versions[key]
	if _, gapEnd := v.at(e.Start, e.End); gapEnd < e.End {
		return false
	}
	if v == nil {
		v = &version{key: key}
		c.versions[key] = v
	}
	e.version = v
	v.extents = slices.Insert(v.extents, v.after(e.Start), e)
	return true
}

func (c *Container) unindexLocked(e *extent) {
	v := e.version
	i := v.after(e.Start)
	if v.extents = slices.Delete(v.extents, i, i+1); len(v.extents) == 0 {
		delete(c.versions, v.key)
	}
	e.version = nil
}

func (c *Container) removeLocked(e *extent) {
	if e.version != nil {
		c.unindexLocked(e)
	}
	if e.element != nil {
		c.lru.Remove(e.element)
	}
	c.clean.Remove(e.file)
	c.accountLocked(-pages(e.Len()), -1)
}

// settleLocked gives a whole extent's file its final name, and makes it evictable.
func (c *Container) settleLocked(e *extent, from *folder.Folder) error {
	name := e.fileName()
	if err := from.Move(e.file, c.clean, name); err != nil {
		return err
	}
	e.file = name
	if e.element == nil {
		e.element = c.lru.PushBack(e)
	}
	return nil
}

// Carry hands the cached bytes of a blob to the version that a rename or a
// change of metadata made of it.
func (v *View) Carry(from, to *azure.Blob) { v.carry(from, to, from.Size, nil) }

// carry moves the extents that end by limit and do not touch changed.
func (v *View) carry(from, to *azure.Blob, limit int64, changed span.Set) {
	c, fromKey, toKey, identity := v.c, keyOf(from), keyOf(to), v.client.Identity()
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.versions[fromKey]
	if old == nil || fromKey == toKey {
		return
	}
	for _, e := range slices.Clone(old.extents) {
		if e.download != nil || e.End > limit || changed.Overlaps(e.Start, e.End) {
			continue
		}
		c.unindexLocked(e)
		if !c.insertLocked(toKey, e) || c.settleLocked(e, c.clean) != nil {
			c.removeLocked(e)
		}
	}
	if old.allows(identity) {
		c.versions[toKey].allow(identity)
	}
}

// donate turns a draft's file, which holds s of b from its first byte on, into
// an extent.
func (v *View) donate(b *azure.Blob, s span.Span, file string, sum uint32) bool {
	c, key, identity := v.c, keyOf(b), v.client.Identity()
	e := &extent{Span: s, file: file, sum: sum}
	c.mu.Lock()
	defer c.mu.Unlock()
	fresh := c.versions[key] == nil
	if !c.insertLocked(key, e) {
		return false
	}
	if c.settleLocked(e, c.drafts) != nil {
		c.unindexLocked(e)
		return false
	}
	if fresh { // else a writer would gain bytes that it never read or wrote
		e.version.allow(identity)
	}
	c.accountLocked(pages(s.Len()), 1)
	return true
}

const bufferSize = 256 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// checksum continues sum over n bytes of f.
func checksum(sum uint32, f folder.File, off, n int64) (uint32, error) {
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	for end := off + n; off < end; off += bufferSize {
		p := buf[:min(bufferSize, end-off)]
		if err := f.Fill(p, off); err != nil {
			return 0, err
		}
		sum = crc32.Update(sum, journal.Castagnoli, p)
	}
	return sum, nil
}
