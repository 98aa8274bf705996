package tree

import (
	"hash/fnv"
	"math/rand/v2"

	"blobfused/azure"
)

// inoBits keeps st_ino within what SQLite and JSON readers hold exactly.
const inoBits = 53

// Inode returns a name's st_ino: the stored one, else a hash of the name.
func Inode(name string, b *azure.Blob) uint64 {
	if b != nil {
		if ino := b.Meta.Inode(name); ino != 0 {
			return ino
		}
	}
	h := fnv.New64a()
	_, _ = h.Write([]byte(name)) // never fails
	sum := h.Sum64()
	return (sum ^ sum>>inoBits) & (1<<inoBits - 1)
}

// NewInode returns the st_ino for a new file. A hash of the name would not do:
// a file that was renamed away may still have it.
func NewInode() uint64 { return 2 + rand.Uint64N(1<<inoBits-2) }
