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
	// enoughMembers shows that for an archive, in seeks, of which one may be to its index.
	// It serves only once, since a later miss means that the cache could not keep the file.
	enoughMembers = 4
)

// EndsArchive says whether the last bytes of a file hold the record that ends a zip.
// Python wheels, JARs, and NumPy's and PyTorch's files are zips too. That a reader
// starts at the end would be no sign, as those of Parquet do and then want little.
func EndsArchive(tail []byte) bool { return bytes.Contains(tail, []byte("PK\x05\x06")) }

// worthFetchingAll says whether the misses have cost about what fetching the whole file would.
func (p *Pattern) worthFetchingAll() bool {
	shuffled, miss := 4*p.backwardSeeks >= p.seeks, p.Link.perTrip(shuffledMiss)
	switch {
	case shuffled && p.backwardSeeks >= 4 && p.misses >= enoughMisses && p.misses*miss >= p.Size:
		return true
	case shuffled && p.Archive && !p.fetchedAll && p.backwardSeeks >= 2 && p.seeks >= enoughMembers && p.seeks*miss >= p.Size:
		return true
	}
	return p.seeks >= 8 && p.seeks*p.Link.perTrip(forwardSeek)+p.missedBytes >= p.Size
}

// ResetMisses forgets the misses so far, which fetching the whole file has paid for.
func (p *Pattern) ResetMisses() {
	p.seeks, p.backwardSeeks, p.misses, p.missedBytes, p.fetchedAll = 0, 0, 0, 0, true
}
