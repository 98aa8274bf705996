package cache

import (
	"blobfused/azure"
	"blobfused/cache/internal/span"
	"blobfused/cache/internal/store"
)

// maxDonations bounds View.donated. Forgetting one costs its writer a HEAD.
const maxDonations = 256

// Carry hands the cached bytes of a blob to a version that begins with all of
// them, as one does that a rename, a change of metadata or an append has made.
// It is cheap at any size.
func (v *View) Carry(from, to *azure.Blob) { v.carry(from, to, from.Size, nil) }

// carry is Carry for a version that has from's bytes below limit, except in changed.
func (v *View) carry(from, to *azure.Blob, limit int64, changed span.Set) {
	v.c.store.Carry(fileOf(from), fileOf(to), limit, changed, v.client.Identity())
}

// donate moves the file of a chunk of b into the store. It must be summed, and one run of
// bytes from the chunk's start. Blocks that lie wholly in that run are kept.
func (v *View) donate(b *azure.Blob, k *chunk, file string) bool {
	s := k.Local[0]
	source := store.Source{Folder: v.c.drafts, Name: file, File: fileOf(b), Span: s, Sum: k.Sum, Blocks: k.prefix.blocks}
	// A mount that wrote all of a blob may read it back with no further proof. One
	// that wrote only a part may not: a proof would also give it the other cached parts.
	v.mu.Lock()
	if len(v.donated) >= maxDonations || v.donated == nil {
		v.donated = map[store.File]span.Set{}
	}
	parts := v.donated[source.File]
	parts.Add(s.Start, s.End)
	if v.donated[source.File] = parts; parts.Covers(0, b.Size) {
		source.Credential = v.client.Identity()
		delete(v.donated, source.File)
	}
	v.mu.Unlock()
	return v.c.store.Adopt(source)
}
