package tree

import (
	"sync/atomic"
	"time"
)

// Records is a store on local disk, which may lose anything at any time.
type Records interface {
	Get(key string) []byte
	Put(key string, value []byte) error
}

// entryStore keeps the chunks of packed pages on disk, a record for each. The records are
// shared with other mounts and outlast this one, but a tree only ever takes back the bytes
// that it stored, which it knows by their hash. So it learns nothing that its own
// credential did not list, and a listing of unchanged names takes no more room.
type entryStore struct {
	records Records // nil if nothing is kept on disk
	last    atomic.Pointer[chunk]
}

func (c chunk) key() string { return "names1/" + c.first }

// put returns p's chunks, or nil if nothing is kept on disk.
func (s *entryStore) put(p *packed) []chunk {
	if s.records == nil {
		return nil
	}
	for i, c := range p.chunks {
		if s.record(c) == nil {
			_ = s.records.Put(c.key(), p.chunkBytes(i)) // a record that is missing costs a request
		}
	}
	return p.chunks
}

// record returns a chunk's bytes, or nil if they are lost.
func (s *entryStore) record(c chunk) []byte {
	if data := s.records.Get(c.key()); hashOf(data) == c.sum {
		return data
	}
	return nil
}

// get returns an outline's page, or nil if any of it is lost.
func (s *entryStore) get(o *outline) *packed {
	if len(o.chunks) == 0 {
		return nil
	}
	records := make([][]byte, len(o.chunks))
	for i, c := range o.chunks {
		if records[i] = s.record(c); records[i] == nil {
			return nil
		}
	}
	return packedFrom(*o, records)
}

// named returns a chunk's entry for a name, or an empty one. ok is false if the chunk is lost.
func (s *entryStore) named(c chunk, name string, at time.Time) (e Entry, ok bool) {
	data := s.record(c)
	if d := newEntryDecoder(data); d.seek(name) >= 0 {
		e = d.entry(at)
	}
	return e, data != nil
}

// locate returns the chunk that would hold a name, or nil, and whether the name is
// its first, and the last name that was located was in the chunk before it.
func (s *entryStore) locate(chunks []chunk, name string) (c *chunk, inOrder bool) {
	i := chunkOf(chunks, name)
	if i < 0 {
		return nil, false
	}
	last := s.last.Swap(&chunks[i])
	return &chunks[i], chunks[i].first == name && i > 0 && last == &chunks[i-1]
}
