package guess

import (
	"math/rand/v2"
	"testing"
	"time"

	"blobfused/cache/internal/span"
)

// reader plays a Pattern against a cache in which every guess is still on its way.
type reader struct {
	Pattern
	fetched          span.Set
	misses, requests int
	all              bool
}

func (r *reader) read(off, length int64) {
	for end := min(off+length, r.Size); off < end; off += 512 * kib {
		to, outcome := min(off+512*kib, end), Waited
		if !r.fetched.Covers(off, to) {
			s, _ := r.Around(off, to)
			r.fetched.Add(s.Start, s.End)
			r.misses, r.requests, outcome = r.misses+1, r.requests+1, Missed
		}
		plan := r.Read(off, to, outcome, func() int64 { return 100 * mib })
		r.all = r.all || plan.All
		for _, s := range plan.Ahead {
			if !r.fetched.Covers(s.Start, s.End) {
				r.fetched.Add(s.Start, s.End)
				r.requests++
			}
		}
	}
}

func (r *reader) bytes() (n int64) {
	for _, s := range r.fetched {
		n += s.Len()
	}
	return n
}

// readMembers reads the index of a zip, and then the members that start at so many MiB.
func readMembers(starts ...int64) func(*reader) {
	return func(r *reader) {
		r.read(r.Size-64*kib, 64*kib)
		r.Archive = true
		for _, start := range starts {
			r.read(start*mib, 16*kib)
		}
	}
}

func TestGuessesFollowWhatTheReaderUses(t *testing.T) {
	var random *rand.Rand
	for name, c := range map[string]struct {
		size             int64
		read             func(*reader)
		bytes            int64 // at most, as are the next two
		misses, requests int
		all              bool
	}{
		"head":            {96 * mib, func(r *reader) { r.read(0, 3*mib) }, 7 * mib, 1, 7, false},
		"stream":          {1024 * mib, func(r *reader) { r.read(0, 1024*mib) }, 1024 * mib, 1, 530, false},
		"from the middle": {1024 * mib, func(r *reader) { r.read(512*mib, 512*mib) }, 512 * mib, 10, 280, false},
		"columns": {500 * mib, func(r *reader) {
			for i := range int64(20) {
				r.read(i*25*mib+mib, 6*mib)
			}
		}, 120 * mib, 24, 120, false},
		"uneven columns": {5000 * mib, func(r *reader) {
			for i := range int64(200) {
				r.read(i*25*mib+random.Int64N(8)*mib, 6*mib)
			}
		}, 1300 * mib, 1200, 1300, false},
		"strided chunks": {1000 * mib, func(r *reader) {
			for i := range int64(200) {
				r.read(i*3*mib+4096, 64*kib)
			}
		}, 260 * 64 * kib, 4, 260, false},
		"strided chunks and their index": {1000 * mib, func(r *reader) {
			for i := range int64(200) {
				if r.read(i*3*mib+4096, 64*kib); i%8 == 7 {
					r.read(i*3*mib+mib, 4*kib)
				}
			}
		}, 270 * 64 * kib, 4 + 25, 260 + 25, false},
		"uneven chunks close together": {1000 * mib, func(r *reader) {
			for i := range int64(2000) {
				r.read(mib+i*500*kib+random.Int64N(100*kib), 64*kib)
			}
		}, 1000 * mib, 4, 530, false},
		"strided chunks whose index misses often": {1000 * mib, func(r *reader) {
			for i := range int64(600) {
				if r.read(8*mib+i*1536*kib, 64*kib); i%2 == 1 {
					r.read(7*mib+i*1536*kib+random.Int64N(256*kib), 4*kib)
				}
				if i%100 == 99 {
					r.read(i*10*kib, 4*kib) // an upper node, far behind
				}
			}
		}, 1000 * mib, 6 + 6, 530, false},
		"narrow columns": {500 * mib, func(r *reader) {
			for i := range int64(20) {
				for _, at := range []int64{1000, 1300, 1900, 2400} {
					r.read(i*25*mib+at*kib, 64*kib)
				}
			}
		}, 80*64*kib + 8*mib, 80, 90, false},
		"wide gaps on a slow link": {1000 * mib, func(r *reader) {
			r.Link.Rate = 12 * mib
			for i := range int64(200) {
				r.read(i*3*mib+random.Int64N(mib), 4*kib)
			}
		}, 250 * 4 * kib, 200, 250, false},
		"short gaps under a cap": {1000 * mib, func(r *reader) {
			r.Link.Cap = 10 * mib
			for i := range int64(200) {
				r.read(mib+i*400*kib+random.Int64N(200*kib), 4*kib)
			}
		}, 250 * 4 * kib, 200, 250, false},
		"a short skim": {1000 * mib, func(r *reader) {
			for i := range int64(12) {
				r.read(mib+i*512*kib+random.Int64N(200*kib), 4*kib)
			}
		}, 30 * mib, 4, 34, false},
		"a long skim that stops": {1000 * mib, func(r *reader) {
			for i := range int64(200) {
				r.read(mib+i*512*kib+random.Int64N(200*kib), 4*kib)
			}
		}, 200 * mib, 4, 130, false},
		"a stride after a skim": {1000 * mib, func(r *reader) {
			for i := range int64(300) {
				r.read(mib+min(i, 4)*200*kib+max(i-4, 0)*3*mib, 4*kib)
			}
		}, 150 * mib, 4, 400, false},
		"one skim after another": {1000 * mib, func(r *reader) {
			for i := range int64(1200) {
				r.read(mib+i/400*300*mib+i%400*400*kib+random.Int64N(200*kib), 4*kib)
			}
		}, 780 * mib, 4 + 2*6, 460, false},
		"close reads that go backward": {1000 * mib, func(r *reader) {
			for i := range int64(20) {
				r.read(500*mib-i*400*kib-random.Int64N(200*kib), 4*kib)
			}
		}, 30 * 4 * kib, 20, 30, false},
		"many reads in one place": {1000 * mib, func(r *reader) {
			r.read(100*mib, 4*kib)
			for range 200 {
				r.read(100*mib+random.Int64N(3*mib), 4*kib)
			}
		}, 20 * mib, 200, 200, false},
		"close columns": {1000 * mib, func(r *reader) {
			for i := range int64(10) {
				r.read(mib+i*3*mib+random.Int64N(2)*mib, 512*kib)
			}
		}, 14 * mib, 10, 14, false},
		"a few records": {64 * mib, func(r *reader) {
			for range 20 {
				r.read(random.Int64N(63*mib), 64*kib)
			}
		}, 20 * 64 * kib, 20, 20, false},
		"many records": {76 * mib, func(r *reader) {
			for range 40 {
				r.read(random.Int64N(75*mib), 16*kib)
			}
		}, mib, 40, 40, true},
		"zip members out of order":        {76 * mib, readMembers(17, 72, 8, 32), mib, 5, 5, true},
		"two members after a large index": {64 * mib, readMembers(60, 30, 8), mib, 4, 4, false},
		"members of a zip that was evicted": {76 * mib, func(r *reader) {
			r.ResetMisses()
			readMembers(17, 72, 8, 32, 15)(r)
		}, mib, 6, 6, false},
		"zip members under a cap": {76 * mib, func(r *reader) {
			r.Link.Cap = 10 * mib
			readMembers(17, 72, 8, 32, 15)(r)
		}, mib, 6, 6, false},
		"zip members in order":         {76 * mib, readMembers(8, 17, 40, 72), mib, 5, 5, false},
		"a few members of a large zip": {7600 * mib, readMembers(1700, 7200, 800, 3200, 1500), mib, 6, 6, false},
	} {
		r := &reader{Pattern: Pattern{Size: c.size}}
		random = rand.New(rand.NewPCG(1, 1))
		c.read(r)
		if r.bytes() > c.bytes || r.misses > c.misses || r.requests > c.requests || r.all != c.all {
			t.Errorf("%s: %d KiB in %d requests, %d misses, and fetch all is %v", name, r.bytes()/kib, r.requests, r.misses, r.all)
		}
	}
}

func TestLongSkimFillsAndKeepsItsAllowance(t *testing.T) {
	p := Pattern{Size: 1024 * mib}
	var plan Plan
	for i := range int64(longSkim) {
		off := i*512*kib + i%2*100*kib
		plan = p.Read(off, off+4*kib, Missed, func() int64 { return 100 * mib })
	}
	if !plan.Guessing || len(plan.Ahead) == 0 || plan.Ahead[len(plan.Ahead)-1].End < 100*mib {
		t.Errorf("the last plan is %+v", plan)
	}
}

// The table visits each passed block under its lock.
func TestSkimAfterALongStridePassesOnlyItsOwnGaps(t *testing.T) {
	p, off := Pattern{Size: 100 << 30}, int64(0)
	allowance := func() int64 { return 100 * mib }
	for ; off < 50<<30; off += 3 * mib {
		p.Read(off, off+4*kib, Hit, allowance)
	}
	var passed int64
	for i := range int64(20) {
		off += 400*kib + i%2*200*kib
		passed += p.Read(off, off+4*kib, Missed, allowance).Passed.Len()
	}
	if passed == 0 || passed > 12*mib {
		t.Errorf("it passed %d MiB", passed/mib)
	}
}

func TestSkimPassesEachGapOnceItIsOutOfReach(t *testing.T) {
	p, passed := Pattern{Size: 1024 * mib}, int64(11*mib) // the record before the one that starts the skim
	for off := int64(10 * mib); off <= 100*mib; off += mib / 2 {
		got := p.Read(off, off+4*kib, Missed, func() int64 { return 100 * mib }).Passed
		if got.Len() > 0 {
			if got.Start != passed {
				t.Fatalf("at %d it passed %v, after %d", off, got, passed)
			}
			passed = got.End
		}
	}
	if want := int64(100*mib + 4*kib - maxGap); passed != want {
		t.Errorf("it passed up to %d, want %d", passed, want)
	}
}

func TestFirstRoundTripOfAStreamBringsItsHead(t *testing.T) {
	for first, want := range map[int64]int64{16 * kib: 16 * kib, 128 * kib: 2 * mib, 256 * kib: longHead} {
		r := &reader{Pattern: Pattern{Size: 96 * mib}}
		if r.read(0, first); r.bytes() != want {
			t.Errorf("a first read of %d KiB fetched %d KiB, want %d", first/kib, r.bytes()/kib, want/kib)
		}
	}
}

// The kernel has four reads under way for one caller, and they arrive in any order.
func TestColumnsWhoseReadsOvertakeEachOtherAreNotTakenForAShuffle(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 1))
		r := &reader{Pattern: Pattern{Size: 500 * mib}}
		for column := int64(7*mib + 12*kib); column < r.Size; column += 25 * mib {
			for off := column; off < column+6*mib; off += reorder {
				for _, i := range random.Perm(4) {
					r.read(off+int64(i)*512*kib, 512*kib)
				}
			}
		}
		if r.all || r.bytes() > 160*mib || r.requests > 160 {
			t.Fatalf("seed %d: %d MiB in %d requests, and fetch all is %v", seed, r.bytes()/mib, r.requests, r.all)
		}
	}
}

func TestPiecesFitTheWindowAndTheLink(t *testing.T) {
	near, busy, far := Link{Rate: 60 * mib}, Link{Rate: 60 * mib, Saturated: true}, Link{Rate: 10 * mib, Saturated: true}
	for _, c := range []struct {
		link         Link
		window, want int64
	}{
		{Link{}, mib, 256 * kib}, {Link{}, 8 * mib, mib}, {Link{}, 100 * mib, 2 * mib}, {Link{}, 1000 * mib, 8 * mib},
		{near, 100 * mib, 2 * mib}, {near, 1000 * mib, 8 * mib},
		{busy, 8 * mib, mib}, {busy, 28 * mib, 2 * mib}, {busy, 48 * mib, 2 * mib}, {busy, 112 * mib, 5 * mib}, {busy, 1000 * mib, 8 * mib},
		{Link{Rate: 20 * mib, Saturated: true}, 1000 * mib, 3 * mib},
		{far, 1000 * mib, mib}, {Link{Rate: kib}, 1000 * mib, mib},
	} {
		if got := c.link.Piece(c.window); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestReaderThatNeverWaitsKeepsASmallWindow(t *testing.T) {
	p := Pattern{Size: 1024 * mib}
	for off := int64(0); off < 200*mib; off += mib {
		for _, s := range p.Read(off, off+mib, Hit, func() int64 { return 100 * mib }).Ahead {
			if s.End > off+mib+longRun {
				t.Fatalf("at %d it guesses up to %d", off, s.End)
			}
		}
	}
}

// walkThrough reads the files of a folder in an order, and returns the bytes that were guessed of each.
func walkThrough(order []int, count int, size int64, whole bool, capacity int64) map[int]int64 {
	var w Walk
	guessed, now := map[int]int64{}, time.Unix(1e9, 0)
	limits := Limits{func() int64 { return 100 * mib }, func() int64 { return capacity }}
	for _, i := range order {
		for _, next := range w.Read(now, Page{"dir", count, func(int) int64 { return size }}, i, limits) {
			guessed[next.Index] += next.Bytes
		}
		if w.Began(size); whole {
			w.Finished(size)
		}
	}
	return guessed
}

func TestWalkFetchesWhatComesNext(t *testing.T) {
	inOrder := make([]int, 20)
	for i := range inOrder {
		inOrder[i] = i
	}
	shuffled := rand.New(rand.NewPCG(2, 2)).Perm(1000)
	for name, c := range map[string]struct {
		guessed      map[int]int64
		files, bytes int64
	}{
		"two files":             {walkThrough(inOrder[:2], 1000, kib, true, 1<<30), 0, 0},
		"five files":            {walkThrough(inOrder[:5], 1000, kib, true, 1<<30), 26, 26 * kib},
		"large files":           {walkThrough(inOrder, 1000, 4*mib, true, 1<<30), 42, 42 * 4 * mib},
		"headers":               {walkThrough(inOrder[:5], 1000, 4*mib, false, 1<<30), 26, 26},
		"a few of many":         {walkThrough(shuffled[:20], 1000, 8*kib, true, 1<<30), 0, 0},
		"a set that fits":       {walkThrough(shuffled[:100], 1000, 8*kib, true, 1<<30), 1000, 8000 * kib},
		"a set that is too big": {walkThrough(shuffled, 1000, 8*kib, true, 4000*kib), 0, 0},
	} {
		var bytes int64
		for _, n := range c.guessed {
			bytes += n
		}
		if int64(len(c.guessed)) != c.files || bytes != c.bytes {
			t.Errorf("%s: %d bytes of %d files were guessed", name, bytes, len(c.guessed))
		}
	}
}
