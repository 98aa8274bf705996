package guess

import "blobfused/cache/internal/span"

const (
	// maxGap is how far apart the records of a skim may be on a fast link.
	// HDF5 steps back up to about this far for the nodes of its index.
	maxGap = 4 * mib
	// gapsPerSecond narrows that on a slow link, where a long gap takes more time than a miss.
	gapsPerSecond = 8
	// skimMiss is what a miss costs a skim, in bytes that could have arrived meanwhile.
	// It is lower than shuffledMiss, as the reader will not come back for the gaps.
	skimMiss = 8 * mib
	// enoughLoss takes three misses that are close together, or more that are not.
	enoughLoss = 22 * mib
)

// skim follows small records that are read in file order with gaps between them,
// such as the chunks of an HDF5 data set or the headers of a tar. Once waiting for
// each has cost more than fetching the gaps would, it reads ahead as a stream does.
// Records that a stride predicts seldom miss, so their gaps are left alone.
type skim struct {
	stream
	loss   int64 // what the misses have cost beyond what fetching the gaps would have
	wasted int64 // what earlier skims fetched beyond their ends; the loss must exceed it too
	passed int64 // Plan.Passed has covered up to here
	active bool  // it is reading ahead
	strays int   // runs since the latest that were not part of the skim
}

func (l Link) maxGap() int64 {
	if l.Rate > 0 {
		return min(maxGap, l.Rate/gapsPerSecond)
	}
	return maxGap
}

// skip notes a read that begins a run, and says whether it is part of an active skim.
func (p *Pattern) skip(off, end int64, outcome Outcome) bool {
	k := &p.skim
	gap := abs(off - k.next)
	switch near := gap <= p.Link.maxGap(); {
	case near && k.active:
	case near && len(p.streams) > 0 && off >= k.start && end-off < bulkRead:
	case k.active && k.strays < maxStrays:
		k.strays++
		return false
	default:
		// The part that was read makes up for earlier waste.
		wasted := k.wasted + max(k.ahead-k.next, 0)
		if k.active {
			wasted = max(wasted-(k.next-k.start), 0)
		}
		*k = skim{stream: stream{start: off, next: end}, wasted: wasted}
		return false
	}
	if outcome == Missed {
		k.loss += skimMiss
		k.ahead = 0 // a guess has failed or been reclaimed
	}
	k.next, k.loss, k.strays = end, max(k.loss-gap, 0), 0
	k.active = k.active || k.loss >= enoughLoss+k.wasted
	// The window starts small, since a few narrow columns of a table look like a skim too.
	switch covered := k.next - k.start; {
	case !k.active:
		return false
	case covered < maxGap:
		k.window = max(k.window, 4*covered)
	case outcome != Hit:
		k.window = max(k.window, 16*covered)
	}
	return true
}

// pass returns what has newly fallen too far behind for the reader to step back to.
func (k *skim) pass() span.Span {
	from := max(k.passed, k.start)
	k.passed = max(from, k.next-maxGap)
	return span.Span{Start: from, End: k.passed}
}
