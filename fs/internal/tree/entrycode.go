package tree

// This file encodes the entries of one chunk of a packed page.

import (
	"encoding/binary"
	"math/bits"
	"time"

	"blobfused/azure"
)

const textCount = 17

// textsOf lists a blob's strings. Each is stored as the length that it shares
// with the entry before, and the rest, since neighbours differ in little.
func textsOf(b *azure.Blob) [textCount]*string {
	h := &b.Headers
	return [...]*string{
		&b.Name, &b.ETag, &b.Type, &b.MD5, &b.VersionID, &b.Owner, &b.Group, &b.Permissions, &b.Tier, &b.Scope,
		&h.Type, &h.Encoding, &h.Language, &h.Disposition, &h.CacheControl, &b.InferredTier, &b.Tags,
	}
}

// The bits that start an entry. Above them is one for each string that differs.
const (
	bitDir = 1 << iota
	bitBlob
	bitArchived
	bitLocked
	bitHeld
	bitFirstText
)

func bitIf(set bool, bit int64) int64 {
	if set {
		return bit
	}
	return 0
}

func appendText(data []byte, text, before string) []byte {
	shared := 0
	for shared < min(len(text), len(before)) && text[shared] == before[shared] {
		shared++
	}
	data = binary.AppendVarint(data, int64(shared))
	return append(binary.AppendVarint(data, int64(len(text)-shared)), text[shared:]...)
}

// pairAt returns an empty pair past the end.
func pairAt(meta azure.Metadata, i int) azure.Pair {
	if i < len(meta) {
		return meta[i]
	}
	return azure.Pair{}
}

func encodeEntries(entries []Entry) (data []byte) {
	before := &azure.Blob{}
	for _, e := range entries {
		b := e.Blob
		if b == nil {
			b = &azure.Blob{Name: e.Name}
		}
		flags := bitIf(e.Dir, bitDir) | bitIf(e.Blob != nil, bitBlob) | bitIf(b.Archived, bitArchived) | bitIf(b.Locked, bitLocked) | bitIf(b.Held, bitHeld)
		texts, old := textsOf(b), textsOf(before)
		for i := range texts {
			flags |= bitIf(*texts[i] != *old[i], bitFirstText<<i)
		}
		for _, n := range []int64{
			flags, b.Size, b.Modified.Unix() - before.Modified.Unix(), b.Created.Unix() - before.Created.Unix(), int64(b.TagCount), int64(len(b.Meta)),
		} {
			data = binary.AppendVarint(data, n)
		}
		for i := range texts {
			if flags&(bitFirstText<<i) != 0 {
				data = appendText(data, *texts[i], *old[i])
			}
		}
		for i, p := range b.Meta {
			data = appendText(appendText(data, p.Key, pairAt(before.Meta, i).Key), p.Value, pairAt(before.Meta, i).Value)
		}
		before = b
	}
	return data
}

// decodeEntries appends what encodeEntries was given.
func decodeEntries(entries []Entry, data []byte, at time.Time) []Entry {
	d := newEntryDecoder(data)
	for d.next() {
		entries = append(entries, d.entry(at))
	}
	return entries
}

// entryDecoder steps through what encodeEntries wrote, and makes strings only for
// the entries that are asked for. It does not check its data, whose hash has shown
// that this process made it.
type entryDecoder struct {
	data []byte

	flags, size, modified, created, tags int64

	texts [textCount]text
	meta  []text // keys and values in turn
	spare []byte // from which a text gets its first buffer
}

// text is one string of the current entry.
type text struct {
	bytes []byte
	last  string // what String returned last, so that neighbours share equal strings
}

func (t *text) String() string {
	if t.last != string(t.bytes) {
		t.last = string(t.bytes)
	}
	return t.last
}

func newEntryDecoder(data []byte) entryDecoder {
	never := time.Time{}.Unix()
	return entryDecoder{data: data, modified: never, created: never, spare: make([]byte, 128)}
}

func (d *entryDecoder) number() int64 {
	n, size := binary.Varint(d.data)
	d.data = d.data[size:]
	return n
}

// update is the inverse of appendText.
func (d *entryDecoder) update(t *text) {
	shared, rest := d.number(), int(d.number())
	if t.bytes == nil && rest <= len(d.spare) {
		t.bytes, d.spare = d.spare[:0:rest], d.spare[rest:]
	}
	t.bytes, d.data = append(t.bytes[:shared], d.data[:rest]...), d.data[rest:]
}

func (d *entryDecoder) next() bool {
	if len(d.data) == 0 {
		return false
	}
	d.flags, d.size = d.number(), d.number()
	d.modified += d.number()
	d.created += d.number()
	d.tags = d.number()
	count := 2 * int(d.number())
	for changed := uint64(d.flags / bitFirstText); changed != 0; changed &= changed - 1 {
		d.update(&d.texts[bits.TrailingZeros64(changed)])
	}
	d.meta = append(d.meta, make([]text, max(0, count-len(d.meta)))...)[:count]
	for i := range d.meta {
		d.update(&d.meta[i])
	}
	return true
}

// seek steps to the entry for a name, and returns how many came before it, or -1.
func (d *entryDecoder) seek(name string) int {
	for i := 0; d.next(); i++ {
		if string(d.texts[0].bytes) == name {
			return i
		}
	}
	return -1
}

func (d *entryDecoder) entry(at time.Time) Entry {
	e := Entry{Name: d.texts[0].String(), Dir: d.flags&bitDir != 0, At: at}
	if d.flags&bitBlob == 0 {
		return e
	}
	e.Blob = &azure.Blob{
		Size: d.size, Modified: time.Unix(d.modified, 0).UTC(), Created: time.Unix(d.created, 0).UTC(),
		Archived: d.flags&bitArchived != 0, Locked: d.flags&bitLocked != 0, Held: d.flags&bitHeld != 0,
		Props: azure.Props{TagCount: int(d.tags)},
	}
	for i, field := range textsOf(e.Blob) {
		*field = d.texts[i].String()
	}
	for i := 0; i < len(d.meta); i += 2 {
		e.Blob.Meta = append(e.Blob.Meta, azure.Pair{Key: d.meta[i].String(), Value: d.meta[i+1].String()})
	}
	return e
}
