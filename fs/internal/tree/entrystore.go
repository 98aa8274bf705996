package tree

import (
	"hash/maphash"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Records is a store on local disk, which may lose anything at any time.
type Records interface {
	Get(key string) []byte
	Put(key string, value []byte) error
}

// chunkSize is how many entries share a record. A lookup decodes one record, and
// memory holds one name for each.
const chunkSize = 32

// entryStore keeps the entries of listings on disk. Its records are shared with other
// mounts and outlast this one, but a tree only ever takes back the bytes that it
// stored, which it knows by their hash. So it learns nothing that its own
// credential did not list, and a listing of unchanged names takes no more room.
type entryStore struct {
	records Records // nil if nothing is kept on disk
	last    atomic.Pointer[chunk]
}

// chunk is one record.
type chunk struct {
	first string // the name that it starts with
	sum   uint64
}

var chunkSeed = maphash.MakeSeed()

func (c chunk) key() string { return "names1/" + c.first }

func (s *entryStore) put(entries []Entry) (chunks []chunk) {
	if s.records == nil {
		return nil
	}
	for part := range slices.Chunk(entries, chunkSize) {
		data := encodeEntries(part)
		c := chunk{strings.Clone(part[0].Name), maphash.Bytes(chunkSeed, data)}
		if s.record(c) == nil {
			_ = s.records.Put(c.key(), data) // a record that is missing costs a request
		}
		chunks = append(chunks, c)
	}
	return chunks
}

// record returns a chunk's bytes, or nil if they are lost.
func (s *entryStore) record(c chunk) []byte {
	if data := s.records.Get(c.key()); maphash.Bytes(chunkSeed, data) == c.sum {
		return data
	}
	return nil
}

// get returns the entries of some chunks, unless one is lost.
func (s *entryStore) get(chunks []chunk, at time.Time) (entries []Entry, ok bool) {
	for _, c := range chunks {
		data := s.record(c)
		if data == nil {
			return nil, false
		}
		entries = decodeEntries(slices.Grow(entries, chunkSize), data, at)
	}
	return entries, len(chunks) > 0
}

// named returns a chunk's entry for a name, if it has one, unless the chunk is lost.
// It copies no other entry, since a shuffled reader pays for this on every file.
func (s *entryStore) named(c chunk, name string, at time.Time) (entries []Entry, ok bool) {
	data := s.record(c)
	for d := newEntryDecoder(data); d.next(); {
		if d.isNamed(name) {
			return []Entry{d.entry(at)}, true
		}
	}
	return nil, data != nil
}

// locate returns the chunk that would hold a name, or nil, and whether the last
// name that was located was in the chunk before it.
func (s *entryStore) locate(chunks []chunk, name string) (c *chunk, inOrder bool) {
	i, found := slices.BinarySearchFunc(chunks, name, func(c chunk, name string) int { return strings.Compare(c.first, name) })
	if !found {
		i--
	}
	if i < 0 {
		return nil, false
	}
	last := s.last.Swap(&chunks[i])
	return &chunks[i], found && i > 0 && last == &chunks[i-1]
}
