package cache

import (
	"hash/crc32"
	"sync"

	"github.com/minio/crc64nvme"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/journal"
	"blobfused/cache/internal/store"
)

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

// runningSums are a chunk's checksums, kept up as its bytes arrive so that they
// need not be read back. All are CRCs, which cost a small part of the copy.
type runningSums struct {
	local      uint32 // the CRC-32C of every local format, over the bytes in the file
	localValid bool
	localEnd   int64 // where those end in the file
	prefix     prefixSums
}

// prefixSums cover the bytes that were written in order from a chunk's start.
type prefixSums struct {
	wire   wireSum
	blocks store.BlockSums // for when the store takes the file
}

// wireSum is the CRC-64 that the service checks, over the first bytes of a block.
type wireSum struct {
	crc    uint64
	length int64
}

func (k *chunk) sums() runningSums {
	if len(k.Local) == 0 {
		return runningSums{localValid: true}
	}
	return runningSums{k.Sum, k.Summed, k.end() - k.Start, k.prefix}
}

func (k *chunk) setSums(s runningSums) { k.Sum, k.Summed, k.prefix = s.local, s.localValid, s.prefix }

// add takes in a write of p at off in the chunk's file.
func (s *runningSums) add(p []byte, off int64) {
	if s.localValid = s.localValid && off >= s.localEnd; s.localValid {
		s.local = crc32.Update(s.local, journal.Castagnoli, p)
	}
	if off < s.prefix.wire.length {
		s.prefix = prefixSums{}
	}
	if off == s.prefix.wire.length {
		_, _ = s.prefix.wire.Write(p)
		s.prefix.blocks.Add(p)
	}
}

// Write implements io.Writer, and never fails.
func (s *wireSum) Write(p []byte) (int, error) {
	s.crc, s.length = crc64nvme.Update(s.crc, p), s.length+int64(len(p))
	return len(p), nil
}
