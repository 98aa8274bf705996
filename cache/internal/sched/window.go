package sched

import (
	"math"
	"math/bits"
	"time"
)

const (
	// firstWindow holds the first read-ahead of a long stream. It doubles within one
	// round trip on a fast link, and shrinks towards smallWindow on a slow one.
	firstWindow = 128 << 20
	smallWindow = 16 << 20
	// throttleMemory is how long a window grows slowly after the service has throttled.
	throttleMemory = 30 * time.Second
	// bestDoubles is how soon a good duration is forgotten, so that a window
	// recovers on a link that has become slower for everyone.
	bestDoubles = time.Minute
)

// window is how many bytes a flow keeps in flight.
//
// Throughput is the window divided by the time that a request takes. So more
// requests bring more throughput for as long as they do not slow each other
// down, and the window compares recent durations with the best that it has seen.
type window struct {
	size, floor, ceiling int64
	throttled            time.Time // when the window was last cut for throttling
	timings              [8]timing // by the size of the request
}

// timing is how long requests of about one size take, in seconds for each byte.
type timing struct {
	recent, best float64
	at           time.Time
}

func newWindow(budget int64) window {
	first := min(firstWindow, budget)
	return window{size: first, floor: min(smallWindow, first/3), ceiling: budget}
}

// timingOf returns the timing for a size. Below 128 KiB the round trip takes
// nearly all the time, so those sizes count as one.
func (w *window) timingOf(bytes int64) (t *timing, counted int64) {
	counted = max(bytes, 128<<10)
	return &w.timings[min(bits.Len64(uint64(counted>>18)), len(w.timings)-1)], counted
}

// observe notes how long a request took.
func (w *window) observe(now time.Time, bytes int64, took time.Duration) {
	t, counted := w.timingOf(bytes)
	sample := max(took.Seconds(), 1e-6) / float64(counted)
	if t.at.IsZero() {
		t.recent, t.best, t.at = sample, sample, now
	}
	t.recent += (sample - t.recent) / 8
	t.best = min(t.recent, t.best*math.Exp2(now.Sub(t.at).Seconds()/bestDoubles.Seconds()))
	t.at = now
}

// adjust is called for each request that succeeds. pressed says that others wait for the window.
func (w *window) adjust(now time.Time, bytes, cost int64, pressed bool) {
	t, _ := w.timingOf(bytes)
	switch {
	case !pressed:
	case now.Sub(w.throttled) < throttleMemory:
		w.size += cost * cost / max(w.size, cost) // one more request in each round trip
	case t.recent <= 2*t.best:
		w.size += cost // twice as many in each round trip
	case t.recent > 3*t.best && w.size > w.floor:
		w.size = max(w.size-cost/4, w.floor)
	}
	w.size = min(w.size, w.ceiling)
}

// throttle halves what is in flight. The requests that were sent together are
// throttled together, so it does that once a second at most.
func (w *window) throttle(now time.Time, inFlight int64) {
	if now.Sub(w.throttled) >= time.Second {
		w.size, w.throttled = max(min(w.size, inFlight)/2, minCost[Down]), now
	}
}
