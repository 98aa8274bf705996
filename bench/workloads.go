package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"slices"
	"time"

	"blobfused/internal/origin"
	"blobfused/internal/testbed"
)

// closing says what close has to mean in a workload that writes.
type closing int

const (
	noClose       closing = iota // nothing is written, or the call itself waits for storage
	storedAnyhow                 // each system does what it does by default
	storedAtClose                // only for systems whose close waits for storage
	storedLater                  // with each system's write-back on
)

// A suite is a group of workloads with a table of its own.
const (
	basic  = "azurite" // everyday work, on Azurite
	fast   = "fast"    // large transfers, on the fast origin
	growth = "growth"  // how blobfused scales, on the fast origin
)

var suiteNames = []string{fast, growth, basic}

type workload struct {
	name, title string
	suite       string
	link        testbed.Link
	bytes       int64 // what the application reads or writes, where CPU time for each GiB matters
	goal        goal

	seed       []file        // stored once
	many       func() []file // makes a seed that is too long to keep while other workloads run
	containers int           // 0 means one, as for mounts
	mounts     int
	setup      setup
	alone      bool // only blobfused runs it
	timeouts   int  // how many times --timeout a run may take; 0 means once
	closing    closing
	bulky      bool // each run stores a large blob
	idle       bool // memory is the score, instead of time

	reset   func(context.Context, container) error // before each run
	warm    []file                                 // read before the clock starts, and checked after it stops
	prepare func(*trial) error                     // before the clock starts
	work    func(*trial) error
	floor   func(*trial) error // the same work with no mount in the way
	stored  []file             // what storage must hold afterwards, beside the seed
}

// goal is what blobfused is tuned toward.
type goal struct {
	Ratio    float64 `json:"ratio,omitempty"` // of its time to the fastest peer's
	Down     int64   `json:"bytes_down,omitempty"`
	Memory   int64   `json:"memory_bytes,omitempty"`
	LessCPU  bool    `json:"less_cpu,omitempty"` // than the fastest peer
	OfNoop   float64 `json:"of_noop,omitempty"`  // its time to that of a FUSE server that does nothing
	Requests int     `json:"requests,omitempty"` // at most so many, and none a download
	Than     string  `json:"than,omitempty"`     // a workload, of whose time it takes at most Times
	Times    float64 `json:"times,omitempty"`
}

func (w workload) score(s sample) float64 {
	if w.idle {
		return float64(s.Memory)
	}
	return s.Seconds
}

func (w workload) format(score float64) string {
	return format(score, w.idle)
}

func format(score float64, isMemory bool) string {
	if isMemory {
		return size(score)
	}
	return seconds(score)
}

type scale float64

func (s scale) of(n int) int { return max(1, int(math.Round(float64(n)*float64(s)))) }

func workloadNames() (names []string) {
	for _, w := range workloads(0.01) {
		names = append(names, w.name)
	}
	return names
}

func workloads(s scale) []workload {
	return slices.Concat(
		inSuite(fast, fastReads(s), fastWrites(s)),
		inSuite(growth, manyFiles(s), slowConnections(s)),
		inSuite(basic, largeReads(s), recordReads(s), smallReads(s), largeWrites(s), smallWrites(s), []workload{idleMounts(s)}))
}

func inSuite(suite string, groups ...[]workload) []workload {
	all := slices.Concat(groups...)
	for i := range all {
		all[i].suite, all[i].link = suite, cmp.Or(all[i].link, origin.Near)
	}
	return all
}

func largeReads(s scale) []workload {
	big := origin.NewFile("big", int64(s.of(256))*mib)
	seed, label := []file{big}, size(float64(big.Size))
	offsets := make([]int64, s.of(20))
	random := rand.New(rand.NewPCG(1, 1))
	for i := range offsets {
		offsets[i] = random.Int64N(big.Size/(4*kib)-16) * 4 * kib
	}
	return []workload{{
		name: "first", title: "First 4 KiB of a cold " + label + " blob", goal: goal{Ratio: 0.5}, seed: seed,
		work: readRanges(big, 4*kib, 0), floor: fetchRanges(big, 4*kib, 0),
	}, {
		name: "read", title: "Read a cold " + label + " blob", goal: goal{Ratio: 0.8}, seed: seed,
		work: readOnEveryMount(big), floor: fetch(big),
	}, {
		name: "scattered", title: fmt.Sprintf("%d scattered 64 KiB reads, cold", len(offsets)), seed: seed,
		goal: goal{Ratio: 0.7, Down: int64(s.of(16)) * mib},
		work: readRanges(big, 64*kib, offsets...), floor: fetchRanges(big, 64*kib, offsets...),
	}, {
		name: "shared", title: "Four mounts read " + label + " at once", goal: goal{Ratio: 0.45}, seed: seed, mounts: 4,
		work: readOnEveryMount(big), floor: fetch(big),
	}, {
		name: "reread", title: "Read " + label + " again, warm", goal: goal{Ratio: 1.1}, seed: seed, warm: seed,
		work: readAgain(seed, 1), floor: readAgain(seed, 1),
	}}
}

func smallReads(s scale) []workload {
	small := smallFiles("small", s.of(300))
	var tree []file
	for i := range s.of(10) * 10 {
		tree = append(tree, smallFiles(fmt.Sprintf("tree/%03d/%d", i/10, i%10), 2)...)
	}
	return []workload{{
		name: "small", title: fmt.Sprintf("%d cold 16 KiB files, in directory order", len(small)), goal: goal{Ratio: 0.2}, seed: small,
		work: readDirectory(small), floor: listAndFetch(small),
	}, {
		name: "small-warm", title: fmt.Sprintf("%d warm files, ten times (read-only mount)", len(small)), goal: goal{Ratio: 0.2},
		seed: small, warm: small, setup: setup{readOnly: true},
		work: readAgain(small, 10), floor: readAgain(small, 10),
	}, {
		name: "immutable", title: fmt.Sprintf("%d warm files, ten times (--immutable)", len(small)), goal: goal{Ratio: 0.2},
		seed: small, warm: small, setup: setup{readOnly: true, immutable: true},
		work: readAgain(small, 10), floor: readAgain(small, 10),
	}, {
		name: "find", title: fmt.Sprintf("find with stat over %d cold directories", len(directories(tree))), goal: goal{Ratio: 0.1}, seed: tree,
		work: find("tree", tree), floor: list(tree),
	}}
}

func largeWrites(s scale) []workload {
	big := origin.NewFile("big", int64(s.of(256))*mib)
	log := file{Name: "log", Size: big.Size + 80, Phase: big.Phase}
	return []workload{{
		name: "write", title: "Write " + size(float64(big.Size)), goal: goal{Ratio: 1, LessCPU: true},
		closing: storedAnyhow, bulky: true, reset: holding(nil), stored: []file{big},
		work: writeFrom(big, 0, chunk), floor: store(parallel, big),
	}, {
		name: "append", title: "Append a line to a cold " + size(float64(big.Size)) + " blob", goal: goal{Ratio: 1},
		closing: storedAnyhow, bulky: true, seed: []file{big}, stored: []file{log},
		reset: func(ctx context.Context, c container) error { return copyBlob(ctx, c.Store, big.Name, log.Name) },
		work:  writeFrom(log, big.Size, chunk), floor: appendBlock(log, big.Size),
	}}
}

func smallWrites(s scale) []workload {
	before := smallFiles("before", s.of(100))
	after := slices.Clone(before)
	for i := range after {
		after[i].Name = path.Join("after", path.Base(after[i].Name))
	}
	return []workload{{
		name: "untar", title: fmt.Sprintf("Untar %d files, each stored at close", len(before)), goal: goal{Ratio: 0.6},
		closing: storedAtClose, reset: holding(nil), stored: before,
		prepare: makeArchive(before), work: untar, floor: store(1, before...),
	}, {
		name: "untar-back", title: fmt.Sprintf("Untar %d files with write-back", len(before)), goal: goal{Ratio: 1},
		closing: storedLater, reset: holding(nil), stored: before,
		prepare: makeArchive(before), work: untar, floor: store(parallel, before...),
	}, {
		name: "rename", title: fmt.Sprintf("Rename a directory of %d blobs", len(before)), goal: goal{Ratio: 0.55},
		reset: holding(before), stored: after,
		work: rename("before", "after"), floor: copyAndDelete(before, after),
	}}
}

func idleMounts(s scale) workload {
	mounts, containers, files := s.of(100), s.of(20), smallFiles(".", 1)
	return workload{
		name: "idle", title: fmt.Sprintf("Memory of %d idle mounts of %d containers", mounts, containers),
		goal: goal{Memory: int64(max(100, mounts)) * mib / 2}, idle: true, seed: files, mounts: mounts, containers: containers,
		prepare: readOnEveryMount(files[0]),
		work:    func(*trial) error { time.Sleep(2 * time.Second); return nil },
	}
}

func smallFiles(dir string, n int) []file {
	files := make([]file, n)
	for i := range files {
		files[i] = origin.NewFile(path.Join(dir, fmt.Sprintf("file%05d", i)), 16*kib)
	}
	return files
}

// directories returns every directory above the files, parents first.
func directories(files []file) (dirs []string) {
	found := map[string]bool{".": true}
	for _, f := range files {
		for dir := path.Dir(f.Name); !found[dir]; dir = path.Dir(dir) {
			found[dir], dirs = true, append(dirs, dir)
		}
	}
	slices.Sort(dirs)
	return dirs
}

// holding resets a container to files alone.
func holding(files []file) func(context.Context, container) error {
	return func(ctx context.Context, c container) error {
		if err := c.empty(ctx); err != nil {
			return err
		}
		return c.populate(ctx, files)
	}
}
