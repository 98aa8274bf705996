package cache

import (
	"sync"
	"sync/atomic"
	"time"

	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/sched"
	"blobfused/cache/internal/store"
)

// filler fills the blocks of one claim, from the disk or else from storage. It
// goes on if the reader that made the claim leaves.
type filler struct {
	reader    *Reader
	guess     bool // nobody waited for the blocks when they were claimed
	streaming bool // they are read sequentially, and so not worth a place in the hot cache
	loading   bool // a loader puts them on the disk
	warming   bool // the loader serves warm or pin, whose bytes do not count as fetched for readers

	downloads atomic.Bool            // some of the blocks come from storage
	allowed   atomic.Pointer[string] // the identity that storage has given bytes to
	answered  atomic.Int64           // when, in Unix nanoseconds

	mu      sync.Mutex
	wanted  bool
	tickets []*sched.Ticket
}

// promote says that a caller now waits for the blocks.
func (f *filler) promote() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.wanted {
		f.wanted = true
		for _, t := range f.tickets {
			t.Promote()
		}
	}
}

// recent says whether storage is being asked for the blocks, or has just given them.
func (f *filler) recent() bool {
	at := f.answered.Load()
	return f.downloads.Load() && (at == 0 || time.Since(time.Unix(0, at)) < time.Second)
}

// fill publishes or fails each claimed block, now or later. It looks at
// the disk only now that the blocks are claimed, so that none is downloaded twice.
func (f *filler) fill(claimed []*blocks.Block) {
	if len(claimed) == 0 {
		return
	}
	r, first := f.reader, claimed[0].Index()
	all := r.view.c.store.Locate(r.file, first, int(claimed[len(claimed)-1].Index()-first)+1)
	var loads []func()
	for len(claimed) > 0 {
		locations, n := all[claimed[0].Index()-first:], 1
		for n < len(claimed) && claimed[n].Index() == claimed[n-1].Index()+1 && locations[n].Found() == locations[0].Found() {
			n++
		}
		run := claimed[:n]
		if claimed = claimed[n:]; locations[0].Found() {
			loads = append(loads, func() { f.load(run, locations[:n]) })
		} else {
			f.download(run)
		}
	}
	for _, load := range loads {
		if f.guess {
			r.view.spawn(load)
		} else {
			load()
		}
	}
}

// load fills a run of blocks from the disk, or from the hot cache in front of it.
func (f *filler) load(run []*blocks.Block, locations []store.Location) {
	c := f.reader.view.c
	table, hot := c.disk.blocks, c.disk.hot
	// A block gets a place in memory at its second read from the disk, so one scan takes none.
	isHot := !f.loading && c.store.Use(locations) && !f.streaming
	for len(run) > 0 && isHot {
		data := hot.Get(c.store.Key(locations[0]))
		if data == nil {
			break
		}
		copy(table.Buffer(run[0]), data)
		table.Publish(run[0], true)
		run, locations = run[1:], locations[1:]
	}
	if len(run) == 0 {
		return
	}
	buffers := make([][]byte, len(run))
	for i, b := range run {
		buffers[i] = table.Buffer(b)
	}
	n := c.store.Read(f.reader.file, run[0].Index(), locations, buffers)
	for i, b := range run[:n] {
		if isHot {
			hot.Set(c.store.Key(locations[i]), buffers[i])
		}
		table.Publish(b, true)
	}
	table.Fail(run[n:], errAgain)
}
