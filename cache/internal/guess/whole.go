package guess

import "bytes"

const (
	// A miss takes a round trip, in which parallel requests would have brought
	// about shuffledMiss bytes. A reader that only moves forward is skipping what it
	// does not want, so its seeks are counted as forwardSeek.
	shuffledMiss = 32 * mib
	forwardSeek  = mib
	// enoughMisses shows that a reader wants more than a few records.
	enoughMisses = 32
)

// EndsArchive says whether the last bytes of a file hold the record that ends a zip.
// Python wheels, JARs, and NumPy's and PyTorch's files are zips too. That a reader
// starts at the end would be no sign, as those of Parquet do and then want little.
func EndsArchive(tail []byte) bool { return bytes.Contains(tail, []byte("PK\x05\x06")) }

// worthFetchingAll says whether the misses have cost about what fetching the whole file would.
func (p *Pattern) worthFetchingAll() bool {
	// An archive's first step back is from its index to a member.
	wantsMany := p.backwardSeeks >= 4 && p.misses >= enoughMisses || p.Archive && p.backwardSeeks >= 2
	shuffled := 4*p.backwardSeeks >= p.seeks
	if wantsMany && shuffled && p.misses*shuffledMiss >= p.Size {
		return true
	}
	return p.seeks >= 8 && p.seeks*forwardSeek+p.missedBytes >= p.Size
}

// ResetMisses forgets the misses so far, which fetching the whole file has paid for.
func (p *Pattern) ResetMisses() { p.seeks, p.backwardSeeks, p.misses, p.missedBytes = 0, 0, 0, 0 }
