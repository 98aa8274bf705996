package sched

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"blobfused/internal/testrun"
)

const mib = 1 << 20

func started(t *Ticket) bool {
	select {
	case <-t.started:
		return true
	default:
		return false
	}
}

// submit queues n downloads of 1 MiB.
func submit(f *Flow, n int, guess bool) (tickets []*Ticket) {
	for range n {
		tickets = append(tickets, f.Submit(Request{Bytes: mib, Memory: mib, Guess: guess}))
	}
	return tickets
}

func wantStarted(t *testing.T, tickets []*Ticket, want int) {
	t.Helper()
	got := 0
	for _, ticket := range tickets {
		if started(ticket) {
			got++
		}
	}
	if got != want {
		t.Fatalf("%d of %d requests have started, want %d", got, len(tickets), want)
	}
}

// drive keeps a flow busy with downloads of 1 MiB, each of which takes what link
// says for that many at once. It returns the MiB moved and the most in flight.
func drive(f *Flow, length time.Duration, link func(inFlight int64) time.Duration) (moved, peak int64) {
	var inFlight, total, most atomic.Int64
	ctx, cancel := context.WithTimeout(context.Background(), length)
	defer cancel()
	var all sync.WaitGroup
	for range 1200 {
		all.Go(func() {
			for ctx.Err() == nil {
				ticket := f.Submit(Request{Bytes: mib, Memory: mib, Guess: true})
				err := ticket.Wait(ctx)
				if err == nil {
					n := inFlight.Add(1)
					most.Store(max(most.Load(), n))
					time.Sleep(link(n))
					inFlight.Add(-1)
					total.Add(1)
				}
				ticket.Done(err)
			}
		})
	}
	all.Wait()
	return total.Load(), most.Load()
}

func TestThroughputOnSlowConnectionsGrowsWithTheBudget(t *testing.T) {
	for _, budget := range []int64{64, 256, 1024} {
		testrun.OnFakeClock(t, func(t *testing.T) {
			moved, peak := drive(New(budget*mib).Flow(), 10*time.Second, func(int64) time.Duration { return time.Second / 2 })
			if most := budget * 20; moved < most*3/4 || peak > budget {
				t.Errorf("a budget of %d MiB moved %d MiB of a possible %d, with %d in flight", budget, moved, most, peak)
			}
		})
	}
}

func TestWindowStopsGrowingOnAFullLink(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		// Forty requests fill the link, and more only share it.
		moved, peak := drive(New(1024*mib).Flow(), 10*time.Second, func(n int64) time.Duration {
			return time.Duration(max(n, 40)) * 100 * time.Millisecond / 40
		})
		if moved < 3600 || peak > 250 {
			t.Errorf("moved %d MiB of a possible 4000, with %d in flight", moved, peak)
		}
	})
}

func TestWaitingCallerGoesBeforeAnyGuess(t *testing.T) {
	f := New(4 * mib).Flow()
	guesses := submit(f, 10, true)
	wantStarted(t, guesses, 4)
	callers := submit(f, 5, false)
	wantStarted(t, callers, 4)
	for _, g := range guesses[:4] {
		g.Done(nil)
	}
	wantStarted(t, guesses, 4)
	guesses[9].Promote()
	callers[0].Done(nil)
	callers[1].Done(nil)
	wantStarted(t, []*Ticket{callers[4], guesses[9]}, 2)
	wantStarted(t, guesses, 5)
}

func TestStalledFlowHoldsUpNoOtherAndGivesWay(t *testing.T) {
	s := New(16 * mib)
	first := submit(s.Flow(), 40, true)
	second := submit(s.Flow(), 40, true)
	wantStarted(t, first, 16)
	wantStarted(t, second, 8)
	for _, ticket := range first[:9] {
		ticket.Done(nil)
	}
	wantStarted(t, first, 17)
}

func TestFlowBorrowsWhatOthersLeaveAndGivesItBack(t *testing.T) {
	s := New(16 * mib)
	light := s.Flow()
	submit(light, 1, true)
	stream := submit(s.Flow(), 40, true)
	wantStarted(t, stream, 15)

	wantStarted(t, submit(light, 20, true), 7)
	for _, ticket := range stream[:7] {
		ticket.Done(nil)
	}
	wantStarted(t, stream, 15)
	stream[7].Done(nil)
	wantStarted(t, stream, 16)
}

func TestUploadsAndDownloadsDoNotCompete(t *testing.T) {
	f := New(4 * mib).Flow()
	submit(f, 10, false)
	wantStarted(t, []*Ticket{f.Submit(Request{Direction: Up, Bytes: 100 * mib, Memory: 100 * mib})}, 1)
}

func TestBackingOffHoldsNoSlotAndThrottlingHalvesTheWindow(t *testing.T) {
	testrun.OnFakeClock(t, func(t *testing.T) {
		f := New(8 * mib).Flow()
		tickets := submit(f, 20, false)
		resume := tickets[0].BackOff(false)
		wantStarted(t, tickets[8:], 1)

		tickets[1].BackOff(true)
		tickets[2].BackOff(true)
		resumed := make(chan error, 1)
		go func() { resumed <- resume(t.Context()) }()
		for _, ticket := range tickets[3:5] {
			ticket.Done(errors.New("failed"))
		}
		synctest.Wait()
		if len(resumed) > 0 {
			t.Fatal("a fifth request runs in a window of four")
		}
		tickets[5].Done(errors.New("failed"))
		if err := <-resumed; err != nil {
			t.Fatal(err)
		}
		wantStarted(t, tickets[8:], 1)
	})
}

func TestCancelledRequestLeavesTheQueue(t *testing.T) {
	s := New(mib)
	tickets := submit(s.Flow(), 3, true)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := tickets[1].Wait(ctx)
	if !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	tickets[1].Done(err)
	tickets[0].Done(nil)
	wantStarted(t, tickets[2:], 1)
	tickets[2].Done(nil)
	if s.busy[Down] != 0 {
		t.Error("an idle flow still takes a share")
	}
}

func TestCapBoundsTheRate(t *testing.T) {
	for _, caps := range [][2]int64{{5 * mib, 0}, {0, 5}, {50 * mib, 5}, {5 * mib, 50}} {
		testrun.OnFakeClock(t, func(t *testing.T) {
			f := New(64 * mib).Flow()
			f.CapDownloads(caps[0], caps[1])
			moved, _ := drive(f, 20*time.Second, func(int64) time.Duration { return time.Millisecond })
			if moved < 99 || moved > 102 {
				t.Errorf("moved %d MiB in 20 s under the caps %v", moved, caps)
			}
			time.Sleep(time.Second) // for the last timer
		})
	}
}

func TestSpeedIsTheBestOfLateLargeBodies(t *testing.T) {
	var s Speed
	now := time.Unix(1e9, 0)
	for i, c := range []struct {
		after, took time.Duration
		bytes, want int64
	}{
		{0, time.Microsecond, 1000, 0},
		{0, time.Second, 8 * mib, 8 * mib},
		{0, time.Second, mib, 8 * mib},
		{bestDoubles, time.Second, mib, 4 * mib},
		{time.Hour, time.Second, mib, mib},
	} {
		now = now.Add(c.after)
		s.Observe(now, c.bytes, 0, c.took)
		if rate, _ := s.Get(); rate != c.want {
			t.Errorf("step %d: the rate is %d, want %d", i, rate, c.want)
		}
	}
}

func TestPathIsSaturatedUntilManyRequestsRunAtFullSpeed(t *testing.T) {
	var s Speed
	for i, c := range []struct {
		requests  int
		waited    time.Duration
		saturated bool
	}{{4, 20 * time.Millisecond, true}, {40, 20 * time.Millisecond, false}, {10, 200 * time.Millisecond, true}} {
		for range c.requests {
			s.Observe(time.Unix(1e9, 0), 2*mib, c.waited, 30*time.Millisecond)
		}
		if _, saturated := s.Get(); saturated != c.saturated {
			t.Errorf("step %d: saturated is %v", i, saturated)
		}
	}
}

func TestGuessThatACallerWaitsForComesBackAsACallers(t *testing.T) {
	f := New(2 * mib).Flow()
	guesses := submit(f, 4, true)
	guesses[0].Promote()
	resume := guesses[0].BackOff(false)
	wantStarted(t, guesses[1:], 2) // so the window is full of guesses again
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := resume(ctx); err != nil {
		t.Fatal(err)
	}
}
