package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

// sample is the figures of one run.
type sample struct {
	Seconds    float64              `json:"seconds"`
	CPUSeconds float64              `json:"cpu_seconds"`
	Memory     int64                `json:"memory_bytes"` // peak RSS, or PSS for idle mounts
	Requests   int                  `json:"requests"`
	Kinds      map[testbed.Kind]int `json:"requests_by_kind,omitempty"`
	Down       int64                `json:"bytes_down"`
	Up         int64                `json:"bytes_up"`
}

// result is every run of one workload on one system.
type result struct {
	System  string   `json:"system"`
	Samples []sample `json:"samples"`
	Error   string   `json:"error,omitempty"`   // ends its runs, and voids them
	Stopped bool     `json:"stopped,omitempty"` // the error is that it outlasted patience
}

// Most of the time would go to peers that are far from the fastest, and so decide
// no ratio. Unless every run is asked for, a peer is not run again once it has
// taken hopeless times as long as another, and is stopped after patience (times
// the scale) if that is hopeless too.
const (
	hopeless = 2
	patience = 15 * time.Second
)

var errOutlasted = errors.New("stopped, far behind another peer")

// bestPeer is the shortest time that any peer has taken, or infinity.
func bestPeer(results ...result) float64 {
	best := math.Inf(1)
	for _, r := range results {
		for _, s := range r.Samples {
			if isPeer(r.System) && r.Error == "" {
				best = min(best, s.Seconds)
			}
		}
	}
	return best
}

// measure runs w in storage of its own, so that no workload depends on another.
func measure(ctx context.Context, o options, w workload, systems []system, progress io.Writer) (results []result, err error) {
	// Azurite frees a replaced blob only minutes later.
	s, err := openStorage(o.account, w.bulky && float64(o.scale)*float64(o.runs*len(systems)) > 20)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	containers := make([]container, max(1, w.containers))
	for i := range containers {
		if containers[i], err = s.newContainer(ctx); err != nil {
			return nil, err
		}
		if err := containers[i].populate(ctx, w.seed); err != nil {
			return nil, err
		}
	}

	var runners []system
	for _, system := range systems {
		if system.runs(w) {
			runners, results = append(runners, system), append(results, result{System: system.name})
		}
	}
	if w.idle {
		o.runs = 1 // it has no clock to be disturbed
	}
	for round := range o.runs {
		for i, system := range runners {
			r := &results[i]
			limit, best := o.timeout, bestPeer(results...)
			mayCut := isPeer(system.name) && !o.everyRun && !math.IsInf(best, 1)
			if r.Error != "" || mayCut && round > 0 && bestPeer(*r) > hopeless*best {
				continue
			}
			if mayCut {
				limit = time.Duration(max(float64(patience)*max(1, float64(o.scale)), hopeless*best*float64(time.Second)))
			}
			_, _ = fmt.Fprintf(progress, "  run %d/%d  %-16s", round+1, o.runs, system.name)
			got, err := runOnce(ctx, o.timeout, limit, w, system, s.proxy, containers)
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
			if err != nil {
				r.Error, r.Stopped = err.Error(), errors.Is(err, errOutlasted)
				_, _ = fmt.Fprintln(progress, " no figure:", err)
				continue
			}
			r.Samples = append(r.Samples, got)
			_, _ = fmt.Fprintf(progress, "%10s  cpu %s  %s  %s\n", w.format(w.score(got)), seconds(got.CPUSeconds), size(float64(got.Memory)), kinds(got.Kinds))
		}
	}
	return results, nil
}

// runOnce gives the whole run timeout, and the part on the clock limit.
func runOnce(ctx context.Context, timeout, limit time.Duration, w workload, s system, proxy *testbed.Proxy, containers []container) (got sample, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	t, err := newTrial(ctx, s, containers)
	if err != nil {
		return got, err
	}
	defer func() {
		if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			err = fmt.Errorf("timed out after %s: %w", timeout, err)
		}
		err = t.explain(err)
		err = errors.Join(err, t.close(cancel))
	}()

	if w.reset != nil {
		if err := w.reset(ctx, containers[0]); err != nil {
			return got, err
		}
	}
	if err := t.mount(max(1, w.mounts), w.readOnly, w.closing == storedLater); err != nil {
		return got, err
	}
	if err := w.warmUp(t); err != nil {
		return got, err
	}
	if err := settle(t, proxy); err != nil {
		return got, err
	}
	cut := time.AfterFunc(limit, cancel)
	got, err = timeWork(t, w, proxy)
	if !cut.Stop() {
		return got, fmt.Errorf("%w, after %s", errOutlasted, limit.Round(time.Second))
	}
	if err != nil {
		return got, err
	}
	if w.stored != nil {
		return got, containers[0].verify(ctx, w.stored, w.seed)
	}
	return got, w.reread(t)
}

// settle keeps the set-up's requests, dirty pages and garbage off the clock.
func settle(t *trial, proxy *testbed.Proxy) error {
	dir, err := os.Open(t.dir)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Syncfs(int(dir.Fd())), dir.Close()); err != nil {
		return err
	}
	runtime.GC()
	if proxy != nil {
		awaitQuiet(t.ctx, proxy)
		proxy.Reset()
	}
	return nil
}

// awaitQuiet returns once no request has been in flight for two round trips.
func awaitQuiet(ctx context.Context, proxy *testbed.Proxy) {
	for before := -1; ctx.Err() == nil; time.Sleep(2 * link.Latency) {
		now := proxy.Counts().Total()
		if now == before && proxy.InFlight() == 0 {
			return
		}
		before = now
	}
}

func timeWork(t *trial, w workload, proxy *testbed.Proxy) (got sample, err error) {
	work, memory := w.work, peakMemory
	if t.system.name == floor {
		work = w.floor
	}
	if w.idle {
		memory = proportionalMemory
	}
	cpuBefore, err := cpuTime(t.pids)
	if err != nil {
		return got, err
	}

	start := time.Now()
	if err := work(t); err != nil {
		return got, err
	}
	// Where close waits for storage the clock stops here, and the check that follows holds the system to it.
	if t.system.name != floor && (w.closing == storedLater || w.closing == storedAnyhow && !t.system.writesThrough) {
		if err := t.containers[0].await(t.ctx, w.stored); err != nil {
			return got, err
		}
	}
	got.Seconds = time.Since(start).Seconds()

	// Read-ahead that goes on after the clock stops is still on the bill.
	if proxy != nil {
		if w.stored == nil {
			awaitQuiet(t.ctx, proxy)
		}
		counts := proxy.Counts()
		got.Requests, got.Kinds, got.Down, got.Up = counts.Total(), counts.Requests, counts.Down, counts.Up
	}
	cpuAfter, err := cpuTime(t.pids)
	if err != nil {
		return got, err
	}
	got.CPUSeconds = (cpuAfter - cpuBefore).Seconds()
	got.Memory, err = memory(t.pids)
	return got, err
}
