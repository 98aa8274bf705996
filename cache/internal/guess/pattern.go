// Package guess works out what a reader will want next from what it has read.
// It does no I/O, and its types are not safe for concurrent use.
//
// A Pattern follows the reads of one file: streams, strides, skims, and scattered
// reads that would be served sooner by fetching all of it. A Walk follows which files
// of a mount are read: the next ones of a folder, or all of a data set.
//
// Guesses must pay their way. They stay within a small multiple of what the
// reader has used, or within what its misses would cost in time. Only a read
// starts one, so they stop when the reader does.
// The reads seen here are the kernel's, which reads up to 2 MiB past its caller.
package guess

import (
	"slices"

	"blobfused/cache/internal/span"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	// wholeFile is the size up to which one request fetches all of a file.
	wholeFile = mib
	// bulkRead is a read that only the kernel's read-ahead or a bulk reader makes.
	// It fetches whole MiB, so a mapped file costs one request for each at most.
	bulkRead = 256 * kib

	maxStreams = 8
	// maxStrays is how many reads elsewhere a stride or a skim outlasts. HDF5, for
	// one, reads the nodes of its index between the chunks.
	maxStrays = 2
	// reorder is how far the kernel's read-ahead strays from its caller's order.
	reorder = 2 * mib
	// longRun is the length from which a stream is likely to go on for long.
	// Shorter ones are headers, records and columns.
	longRun = 8 * mib
	// longHead is longRun for a stream from the start of a file. A bulk reader gets all
	// of it in one round trip, and `head -c 1M` still downloads less than 8 MiB.
	longHead = 7 * mib
	// headWindow is the least that is fetched ahead of that reader until then.
	headWindow = 4 * mib
)

// Pattern follows the reads of one file. Set Size, and leave the rest zero.
type Pattern struct {
	Size int64
	// Expected is how much a reader at the start is likely to want, going by other files.
	Expected int64
	Link     Link
	// Archive says that the file is a zip, whose reader seldom stops at a few members.
	Archive bool

	streams []stream // the most recent first
	stride  stride
	skim    skim

	seeks, backwardSeeks int64 // of those that missed
	misses, missedBytes  int64
	fetchedAll           bool // the whole file has been fetched before
}

// stream is one run of reads.
type stream struct {
	start, next int64
	read        int64 // bytes, of which a reader that skips has few
	window      int64
	ahead       int64 // guesses have been made up to here
}

// stride follows runs that start at equal distances.
type stride struct {
	last, step int64 // where the latest run began, and how far after the one before
	length     int64 // of the run before the latest
	repeats    int64
	strays     int   // runs since the latest that were not part of the stride
	ahead      int64 // how many of the next runs have been guessed
}

// predicted says whether the latest run was among those that the stride guesses.
func (t *stride) predicted() bool { return t.repeats > 2 && t.strays == 0 }

// Outcome is what a read found.
type Outcome int

// The outcomes, from the best to the worst.
const (
	Hit    Outcome = iota // all of it was here
	Waited                // for a download that was under way
	Missed                // it had to start one
)

// Plan is what to fetch after a read.
type Plan struct {
	Ahead    []span.Span // one request each
	Passed   span.Span   // what a skim has left behind
	All      bool        // fetching the whole file would now pay
	Finished bool        // this read ended a run through the whole file
	Guessing bool        // a stream has more to guess, and so needs its allowance
}

func (p *Pattern) streamAt(off, end int64) int {
	return slices.IndexFunc(p.streams, func(s stream) bool {
		return off <= s.next+min(s.read, reorder) && end >= max(s.start, s.next-2*reorder)
	})
}

// Around returns what to fetch with a read that misses, and whether the read is
// part of a run. It includes the read.
func (p *Pattern) Around(off, end int64) (s span.Span, streaming bool) {
	i := p.streamAt(off, end)
	streaming = end-off >= bulkRead || i >= 0 && p.streams[i].read >= bulkRead
	s = span.Span{Start: off, End: end}
	switch {
	case p.Size <= wholeFile:
		s = span.Span{End: p.Size}
	case off == 0 && p.Expected >= p.Size && p.Size <= 2*mib:
		s.End = p.Size
	case streaming || off == 0 && p.Expected >= mib:
		s = span.Span{Start: off / mib * mib, End: min((end+mib-1)/mib*mib, p.Size)}
	}
	return s, streaming
}

// Read notes a read. allowance says how many bytes may be ahead of the reader,
// and is called only if there is something to guess.
func (p *Pattern) Read(off, end int64, outcome Outcome, allowance func() int64) (plan Plan) {
	s, i := stream{start: off, next: off}, p.streamAt(off, end)
	if i >= 0 {
		s = p.streams[i]
		p.streams = slices.Delete(p.streams, i, i+1)
	} else {
		plan.Ahead = p.seek(off, end, outcome, allowance)
		if p.skip(off, end, outcome) {
			plan.Ahead, plan.Passed = p.advance(&p.skim.stream, min(p.skim.window, allowance())), p.skim.pass()
		}
	}
	finished := s.finished(p.Size)
	s.start, s.next, s.read = min(s.start, off), max(s.next, end), s.read+end-off
	plan.Finished = !finished && s.finished(p.Size)
	if outcome == Missed {
		p.misses++
		if end-off >= bulkRead { // its whole MiB takes about as long as the round trip
			p.misses++
		}
		p.missedBytes += end - off
		s.ahead = 0 // a guess has failed or been reclaimed
		plan.All = p.worthFetchingAll()
	}
	if justified := p.justified(s); justified > 0 && s.ahead < p.Size {
		// The window grows only while the reader has to wait, so that little is
		// fetched long before a slow reader wants it.
		if s.window = max(s.window, min(justified, longRun)); outcome != Hit {
			s.window = max(s.window, justified)
		}
		plan.Ahead = append(plan.Ahead, p.advance(&s, min(s.window, justified, allowance()/p.longStreams(s)))...)
	}
	p.streams = slices.Insert(p.streams[:min(len(p.streams), maxStreams-1)], 0, s)
	plan.Guessing = p.stride.repeats > 0 || p.skim.active || slices.ContainsFunc(p.streams, func(s stream) bool { return s.window > 0 && s.ahead < p.Size })
	return plan
}

func (s stream) finished(size int64) bool {
	return s.start == 0 && s.next >= size && s.read >= size-size/8
}

// justified is the largest window for what a stream has read. It grows fast
// from the start of a file, where most readers go on to the end, and slowly elsewhere.
func (p *Pattern) justified(s stream) int64 {
	used := min(s.read, s.next-s.start)
	switch {
	case p.Size <= wholeFile:
		return 0
	case s.start == 0 && used >= longHead:
		return max(16*used, p.Expected)
	case s.start == 0 && used >= bulkRead:
		return max(longHead-s.next, headWindow, p.Expected)
	case s.start == 0 && used >= bulkRead/2:
		return max(16*used, p.Expected)
	case s.start == 0:
		return p.Expected
	case used >= 2*longRun:
		return 4 * used
	case used >= longRun:
		return used
	}
	return 0
}

// longStreams counts s and the other streams that share its allowance.
func (p *Pattern) longStreams(s stream) int64 {
	n := int64(1)
	for _, o := range p.streams {
		if o.window >= longRun && o.ahead < p.Size && (o.next < s.start || o.next > s.next) {
			n++
		}
	}
	return n
}

// advance returns the aligned pieces that have come into a stream's window.
func (p *Pattern) advance(s *stream, window int64) (pieces []span.Span) {
	piece := p.Link.Piece(window)
	for s.ahead = max(s.ahead, s.next); s.ahead < p.Size; {
		end := min((s.ahead/piece+1)*piece, p.Size)
		if end > s.next+window {
			break
		}
		pieces = append(pieces, span.Span{Start: s.ahead, End: end})
		s.ahead = end
	}
	return pieces
}

// seek notes a read that begins a run, and returns the next runs if they have a stride.
func (p *Pattern) seek(off, end int64, outcome Outcome, allowance func() int64) (runs []span.Span) {
	t := &p.stride
	if len(p.streams) == 0 {
		t.last = off
		return nil
	}
	if outcome == Missed {
		// A short step back may be only the kernel's reads overtaking each other.
		if p.seeks++; off < t.last-reorder {
			p.backwardSeeks++
		}
	}
	before, step := p.streams[0], off-t.last
	if t.strays == 0 {
		t.length = before.next - before.start
	}
	length := max(t.length, end-off)
	// Records seldom lie on pages, so equal steps differ by some.
	slack := min(max(abs(step)/32, 8*kib), bulkRead)
	switch {
	case abs(step-t.step) <= slack && length < abs(step):
		t.repeats, t.ahead = t.repeats+1, max(t.ahead-1, 0)
	case t.repeats >= 2 && t.strays < maxStrays:
		t.strays++
		return nil
	default:
		t.repeats, t.ahead = 0, 0
	}
	t.last, t.step, t.strays = off, step, 0
	if t.repeats < 2 {
		return nil
	}
	// The rest of this run, and one more run for every six that came true.
	first, last := t.ahead+1, min(t.repeats/6+1, allowance()/length-1)
	if t.ahead == 0 {
		first = 0
	}
	for n := first; n <= last; n++ {
		start := off + n*step
		for from, to := max(start, 0), min(start+length, p.Size); from < to; from += 2 * mib {
			runs = append(runs, span.Span{Start: from, End: min(from+2*mib, to)})
		}
		t.ahead = n
	}
	return runs
}

func abs(n int64) int64 { return max(n, -n) }
