package guess

import "blobfused/cache/internal/span"

const (
	// maxGap is how far apart the records of a skim may be.
	// HDF5 steps back up to about this far for the nodes of its index.
	maxGap = 4 * mib
	// skimMiss is what a miss costs a skim on a fast link, in bytes that could have arrived
	// meanwhile. It is lower than shuffledMiss, as the reader will not come back for the gaps.
	skimMiss = 8 * mib
	// enoughGain takes three misses that are close together, or more that are not.
	enoughGain = 22 * mib
	// A short skim may be a query or a few narrow columns. For each record so far it reads
	// ahead perRecord, which is 16 times the record's block. From longSkim records on,
	// it reads ahead as much as their misses would have cost.
	perRecord = 2 * mib
	longSkim  = 16
)

// skim follows small records that are read in file order with gaps between them,
// such as the chunks of an HDF5 data set or the headers of a tar. While waiting for
// each would cost more than fetching the gaps does, it reads ahead as a stream does.
type skim struct {
	stream
	active  bool  // it is reading ahead
	records int64 // those that went further than any before
	reached int64 // where the latest of them ended
	strays  int   // runs since the latest that were not part of the skim
	gain    int64 // what the recent misses would cost, less their gaps
	wasted  int64 // what earlier skims fetched beyond their ends; to start, the gain must exceed it too
	passed  int64 // Plan.Passed has covered up to here
}

// skip notes a read that begins a run, after seek has. It says whether the read is part of an active skim.
func (p *Pattern) skip(off, end int64, outcome Outcome) bool {
	k := &p.skim
	gap := abs(off - k.next)
	switch {
	case gap <= maxGap && k.active:
	case gap <= maxGap && k.records > 0 && off >= k.start && end-off < bulkRead:
	case k.active && k.strays < maxStrays:
		k.strays++
		return false
	default:
		k.restart(off, end)
		return false
	}
	// An active skim has no misses to count, so it counts the records that no stride would have fetched.
	if outcome == Missed || k.active && !p.stride.predicted() {
		k.gain += p.Link.skimMiss()
	}
	k.next, k.gain, k.strays = end, max(k.gain-gap, 0), 0
	if end > k.reached {
		k.records, k.reached = k.records+1, end
	}
	switch {
	case k.active && k.gain == 0:
		k.restart(off, end)
	case k.active || k.gain >= enoughGain+k.wasted:
		k.active, k.gain = true, min(k.gain, enoughGain)
		k.window = k.records * p.Link.skimMiss()
		if k.records < longSkim {
			k.window = min(k.window, k.records*perRecord)
		}
	default:
		k.passed = off // no gap has been fetched yet
	}
	return k.active
}

// restart ends the skim, and begins another with a read.
func (k *skim) restart(off, end int64) {
	wasted := k.wasted
	if k.active { // what was read makes up for what was not
		wasted = max(wasted+max(k.ahead-k.next, 0)-(k.next-k.start), 0)
	}
	*k = skim{stream: stream{start: off, next: end}, records: 1, reached: end, wasted: wasted}
}

// pass returns what has newly fallen too far behind for the reader to step back to.
func (k *skim) pass() span.Span {
	from := max(k.passed, k.start)
	k.passed = max(from, k.next-maxGap)
	return span.Span{Start: from, End: k.passed}
}
