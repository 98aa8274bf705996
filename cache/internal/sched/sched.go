// Package sched decides when each download and upload of a worker may start.
//
// A Scheduler has a budget in bytes for each direction. Every mount has a Flow,
// and the flows that are busy get equal shares of the budget. A flow may also
// borrow what the others leave unused. Within that it has a window, which grows
// while more requests bring more throughput and shrinks when they only slow each
// other down or the service throttles.
//
// What must hold:
//
//   - A request that a caller waits for never waits for a guess. Guesses in
//     flight are not counted against it, and queued ones start after it.
//   - A flow never waits for another flow, so a stalled mount holds up nobody.
//     It gets its share at once, and a borrower then starts nothing until the
//     budget has room or it is below its own share again.
//   - A request that is backing off holds no part of the window.
package sched

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// Direction tells downloads from uploads. Each has its own budget and windows,
// since a link carries both at once.
type Direction int

// The directions.
const (
	Down Direction = iota
	Up
)

// minCost is the least that a request is charged, for its connection and its buffers.
var minCost = [...]int64{Down: 512 << 10, Up: 1 << 20}

// Request describes one transfer.
type Request struct {
	Direction Direction
	Bytes     int64 // that it moves
	Memory    int64 // that it holds while it runs; 0 for a body that is read from a file
	Guess     bool  // no caller waits for it yet
}

// Scheduler shares one budget between flows.
type Scheduler struct {
	budget int64

	mu      sync.Mutex // guards every flow and ticket
	busy    [2]int64   // flows that have a request queued or running, by direction
	running [2]int64   // the cost in flight of all flows
}

// New returns a scheduler that keeps about budget bytes in flight in each direction.
// The total can exceed that while a flow finishes the requests that it borrowed for.
func New(budget int64) *Scheduler { return &Scheduler{budget: budget} }

// Flow is one mount's requests.
type Flow struct {
	s     *Scheduler
	lanes [2]lane
}

// lane is a flow's requests in one direction.
type lane struct {
	s         *Scheduler
	direction Direction
	window    window

	waiting, guesses list.List // of *Ticket, oldest first
	running, demand  int64     // the cost in flight: of all requests, and of those that are no guess
	busy             bool

	byteRate, requestRate int64     // the caps, for each second; 0 for none
	paid                  time.Time // when the cap has paid for all that was started
	timer                 *time.Timer
}

// Flow returns a new flow. It needs no closing.
func (s *Scheduler) Flow() *Flow {
	f := &Flow{s: s}
	for d := range f.lanes {
		f.lanes[d] = lane{s: s, direction: Direction(d), window: newWindow(s.budget)}
	}
	return f
}

// CapDownloads limits the flow's downloads to so many bytes and requests a second. 0 is no cap.
func (f *Flow) CapDownloads(bytes, requests int64) {
	f.s.mu.Lock()
	defer f.s.mu.Unlock()
	f.lanes[Down].byteRate, f.lanes[Down].requestRate = bytes, requests
	f.lanes[Down].dispatch()
}

// Ticket is a request's place in the queue, and then its part of the window.
type Ticket struct {
	lane *lane
	Request
	cost int64

	queued   *list.Element
	started  chan struct{} // closed when it leaves the queue to run
	running  bool
	began    time.Time
	promoted bool // a caller waits for it; a running guess stays counted as one
	paused   bool // it has backed off, so its duration says nothing of the link
}

// Submit queues a request. The caller must call Done, also if Wait fails.
func (f *Flow) Submit(r Request) *Ticket {
	t := &Ticket{lane: &f.lanes[r.Direction], Request: r, cost: max(r.Memory, minCost[r.Direction])}
	f.s.mu.Lock()
	defer f.s.mu.Unlock()
	t.enqueue()
	return t
}

func (t *Ticket) queue() *list.List {
	if t.Guess {
		return &t.lane.guesses
	}
	return &t.lane.waiting
}

func (t *Ticket) enqueue() {
	t.started = make(chan struct{})
	if t.paused { // it was first once already
		t.queued = t.queue().PushFront(t)
	} else {
		t.queued = t.queue().PushBack(t)
	}
	t.lane.dispatch()
}

// Wait returns once the request may start.
func (t *Ticket) Wait(ctx context.Context) error {
	select {
	case <-t.started:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Promote says that a caller now waits for what was a guess.
func (t *Ticket) Promote() {
	l := t.lane
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	if t.promoted = true; !t.Guess || t.running {
		return
	}
	t.Guess = false
	if t.queued != nil {
		l.guesses.Remove(t.queued)
		t.queued = l.waiting.PushBack(t)
		l.dispatch()
	}
}

// BackOff gives up the request's part of the window for a pause between two
// tries. resume waits to get it back.
func (t *Ticket) BackOff(throttled bool) (resume func(context.Context) error) {
	l := t.lane
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	if throttled {
		l.window.throttle(time.Now(), l.running)
	}
	t.paused = true
	t.leave()
	t.Guess = t.Guess && !t.promoted
	return func(ctx context.Context) error {
		l.s.mu.Lock()
		t.enqueue()
		l.s.mu.Unlock()
		return t.Wait(ctx)
	}
}

// Done ends the request. err is its result.
func (t *Ticket) Done(err error) {
	l := t.lane
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	if t.running && err == nil {
		now, pressed := time.Now(), l.waiting.Len()+l.guesses.Len() > 0 && l.timer == nil
		if !t.paused {
			l.window.observe(now, t.Bytes, now.Sub(t.began))
		}
		l.window.adjust(now, t.Bytes, t.cost, pressed)
	}
	t.leave()
}

func (t *Ticket) leave() {
	l := t.lane
	if t.queued != nil {
		t.queue().Remove(t.queued)
	}
	if t.running {
		l.charge(t, -t.cost)
	}
	t.queued, t.running = nil, false
	l.dispatch()
}

func (l *lane) charge(t *Ticket, cost int64) {
	l.s.running[l.direction] += cost
	l.running += cost
	if !t.Guess {
		l.demand += cost
	}
}

// dispatch starts what the window, the share and the cap allow.
func (l *lane) dispatch() {
	busy := l.running > 0 || l.waiting.Len()+l.guesses.Len() > 0
	if busy && !l.busy {
		l.s.busy[l.direction]++
	} else if l.busy && !busy {
		l.s.busy[l.direction]--
	}
	l.busy = busy
	for busy {
		next, inFlight := l.waiting.Front(), l.demand
		if next == nil {
			next, inFlight = l.guesses.Front(), l.running
		}
		if next == nil {
			return
		}
		t := next.Value.(*Ticket)
		if inFlight > 0 && inFlight+t.cost > l.limit(t.Guess) || !l.pay(t.Bytes) {
			return
		}
		t.queue().Remove(next)
		t.queued, t.running, t.began = nil, true, time.Now()
		l.charge(t, t.cost)
		close(t.started)
	}
}

// limit is how much the lane may have in flight.
func (l *lane) limit(guess bool) int64 {
	others := l.s.running[l.direction] - l.running
	share := max(l.s.budget/l.s.busy[l.direction], l.s.budget-others)
	if !guess { // however many mounts are busy, each serves a few callers at once
		share = max(share, 4*minCost[l.direction])
	}
	return min(share, l.window.size)
}

// pay charges a request to the caps. If they are in debt, it arranges another dispatch instead.
func (l *lane) pay(bytes int64) bool {
	var seconds float64
	if l.byteRate > 0 {
		seconds = float64(bytes) / float64(l.byteRate)
	}
	if l.requestRate > 0 {
		seconds = max(seconds, 1/float64(l.requestRate))
	}
	if seconds == 0 {
		return true
	}
	now := time.Now()
	if debt := l.paid.Sub(now); debt > 0 {
		if l.timer == nil {
			l.timer = time.AfterFunc(debt, func() {
				l.s.mu.Lock()
				defer l.s.mu.Unlock()
				l.timer = nil
				l.dispatch()
			})
		}
		return false
	}
	// A timer fires a little late, and that time is not lost.
	if earliest := now.Add(-10 * time.Millisecond); l.paid.Before(earliest) {
		l.paid = earliest
	}
	l.paid = l.paid.Add(time.Duration(seconds * float64(time.Second)))
	return true
}
