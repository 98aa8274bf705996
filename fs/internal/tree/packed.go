package tree

import (
	"hash/maphash"
	"slices"
	"strings"
)

// chunkSize is how many entries are encoded together. A lookup decodes one chunk.
const chunkSize = 32

// chunk describes the encoding of up to chunkSize entries.
type chunk struct {
	first string // the name that it starts with
	sum   uint64 // the hash of its bytes
}

var chunkSeed = maphash.MakeSeed()

func hashOf(data []byte) uint64 { return maphash.Bytes(chunkSeed, data) }

// chunkOf returns the place of the chunk that would hold a name, or -1.
func chunkOf(chunks []chunk, name string) int {
	i, found := slices.BinarySearchFunc(chunks, name, func(c chunk, name string) int { return strings.Compare(c.first, name) })
	if !found {
		i--
	}
	return i
}

// packed is a page as memory keeps it. Encoded, a name takes a tenth of the room or
// less, and gives the garbage collector nothing to follow. It is never changed once it is kept.
type packed struct {
	outline         // with its chunks
	data    []byte  // of all chunks, one after another
	ends    []int32 // where each chunk ends in data
	older   []Entry // Name and At of the entries that were seen before the page was; the encoding has no At
}

func pack(p page) *packed {
	var records [][]byte
	p.chunks, p.count = make([]chunk, 0, (len(p.entries)+chunkSize-1)/chunkSize), len(p.entries)
	for part := range slices.Chunk(p.entries, chunkSize) {
		data := encodeEntries(part)
		records, p.chunks = append(records, data), append(p.chunks, chunk{strings.Clone(part[0].Name), hashOf(data)})
	}
	k := packedFrom(p.outline, records)
	for _, e := range p.entries {
		if e.At.Before(p.at) {
			k.older = append(k.older, Entry{Name: strings.Clone(e.Name), At: e.At})
		}
	}
	return k
}

// packedFrom takes the bytes of each of o's chunks.
func packedFrom(o outline, records [][]byte) *packed {
	k := &packed{outline: o, data: slices.Concat(records...), ends: make([]int32, len(records))}
	end := 0
	for i, data := range records {
		end += len(data)
		k.ends[i] = int32(end)
	}
	return k
}

// cost is about the memory that the page takes.
func (k *packed) cost() int64 {
	return k.outline.cost() + int64(96+cap(k.data)+4*len(k.ends)+len(k.older)*(64+len(k.last)))
}

func (k *packed) chunkBytes(i int) []byte {
	var start int32
	if i > 0 {
		start = k.ends[i-1]
	}
	return k.data[start:k.ends[i]:k.ends[i]]
}

// dated gives a decoded entry its time.
func (k *packed) dated(e Entry) Entry {
	if i, found := find(k.older, e.Name); found {
		e.At = k.older[i].At
	}
	return e
}

func (k *packed) unpack() page {
	entries := make([]Entry, 0, k.count)
	for i := range k.chunks {
		entries = decodeEntries(entries, k.chunkBytes(i), k.at)
	}
	for i, e := range entries {
		entries[i] = k.dated(e)
	}
	return page{k.outline, entries}
}

// seek returns a name's place in the page and a decoder that stands there, or -1.
func (k *packed) seek(name string) (index int, d entryDecoder) {
	i := chunkOf(k.chunks, name)
	if i < 0 {
		return -1, d
	}
	d = newEntryDecoder(k.chunkBytes(i))
	if index = d.seek(name); index < 0 {
		return -1, d
	}
	return i*chunkSize + index, d
}

// named returns a name's entry, or an empty one.
func (k *packed) named(name string) Entry {
	if index, d := k.seek(name); index >= 0 {
		return k.dated(d.entry(k.at))
	}
	return Entry{}
}

// Neighbours is the page of a listing that has some name. It may be of any age, so it
// serves only for guesses. It is quickest when its entries are asked for in order.
type Neighbours struct {
	First string // the page's first name
	Len   int
	Index int // the name's place

	page    *packed
	decoder entryDecoder
	at      int // where the decoder stands
}

// Neighbours returns nil unless a page in memory lists the name.
func (t *Tree) Neighbours(name string) *Neighbours {
	prefix, _ := Split(name)
	l := t.listing(prefix)
	for i := range l {
		if !l[i].spans(name) {
			continue
		}
		if p := t.inMemory(prefix, &l[i]); p != nil {
			if index, d := p.seek(name); index >= 0 {
				return &Neighbours{First: p.first, Len: p.count, Index: index, page: p, decoder: d, at: index}
			}
		}
	}
	return nil
}

func (n *Neighbours) moveTo(i int) {
	if i < n.at || i/chunkSize != n.at/chunkSize {
		n.decoder, n.at = newEntryDecoder(n.page.chunkBytes(i/chunkSize)), i/chunkSize*chunkSize-1
	}
	for ; n.at < i; n.at++ {
		n.decoder.next()
	}
}

// Size returns the size of entry i as it was listed, or 0 for a directory.
func (n *Neighbours) Size(i int) int64 {
	if n.moveTo(i); n.decoder.flags&bitDir != 0 {
		return 0
	}
	return n.decoder.size
}

// Entry returns entry i.
func (n *Neighbours) Entry(i int) Entry {
	n.moveTo(i)
	return n.page.dated(n.decoder.entry(n.page.at))
}
