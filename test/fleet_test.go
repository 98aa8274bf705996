package test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
	"blobfused/test/internal/history"
)

// The fleet tests are the model test of several machines. Their supervisors and
// an SDK client do random things to a few names under random faults, and package
// history checks the outcome. A seed fixes each program's choices but not how the
// programs interleave, so a failure may need several runs to come back.

func TestFleetOfTwoLosesNothing(t *testing.T) { runFleets(t, 1, nil, nil) }

func TestFleetOfThreeLosesNothing(t *testing.T) {
	runFleets(t, 2, nil, []string{"--file-cache-timeout-in-seconds=0"}, []string{"--write-back"})
}

// fleetDir holds the names. Nothing lists its parent, so no mount takes a
// listing of it for part of a walk.
const fleetDir = "shared"

var fleetNames = []string{"a", "b", "c"}

// runFleets runs one machine for each set of mount flags.
func runFleets(t *testing.T, series uint64, flags ...[]string) {
	for round := range sized[uint64](1, 25) {
		seed := testrun.RunSeed() + round
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Logf("BLOBFUSED_SEED=%d makes these choices first", seed)
			newFleet(t, rand.New(rand.NewPCG(seed, series)), flags).run()
		})
	}
}

type fleet struct {
	t        *testing.T
	random   *rand.Rand // for the test's goroutine alone
	recorder *recorder
	machines []*machine
	kills    chan *machine // a proxy asks here for its machine's worker to be killed
	faults   map[string][]*testbed.Fault
}

type machine struct {
	*Mount
	name      string
	writeBack bool
	changing  map[string]*sync.Mutex // by name: the checker wants one change at a time from a machine
}

func newFleet(t *testing.T, random *rand.Rand, flags [][]string) *fleet {
	b := newBed(t)
	b.Store.Put(fleetDir, "", "hdi_isfolder", "true")
	f := &fleet{t: t, random: random, recorder: &recorder{t: t, store: b.Store.Raw}, kills: make(chan *machine), faults: map[string][]*testbed.Fault{}}
	for i := range flags {
		if i > 0 {
			b = b.Elsewhere()
		}
		m := &machine{Mount: b.Mount(flags[i]...), name: string(rune('A' + i)), changing: map[string]*sync.Mutex{}}
		m.writeBack = slices.Contains(flags[i], "--write-back")
		for _, name := range fleetNames {
			m.changing[name] = new(sync.Mutex)
		}
		b.Proxy.Use(f.recorder.layer(m.name))
		f.injectFaults(m)
		f.machines = append(f.machines, m)
	}
	return f
}

func (f *fleet) newRandom() *rand.Rand { return rand.New(rand.NewPCG(f.random.Uint64(), 0)) }

func (f *fleet) injectFaults(m *machine) {
	inject := func(name string, rule testbed.Rule) { f.faults[name] = append(f.faults[name], m.Proxy.Inject(rule)) }

	kill := func(w http.ResponseWriter, r *testbed.Request, next http.Handler) {
		select {
		case f.kills <- m:
		case <-r.Context().Done():
		}
		testbed.Stall(w, r, next)
	}
	// The worker dies once at any request, and once just as a change has landed.
	inject("killed worker", testbed.Rule{Skip: f.random.IntN(100), Times: 1, Do: kill})
	inject("killed worker", testbed.Rule{Kinds: testbed.Changes, Skip: f.random.IntN(30), Times: 1, Do: testbed.AfterLanding(nil, kill)})

	fail := testbed.Fail(http.StatusInternalServerError, "InternalError")
	for _, fault := range []struct {
		name string
		do   testbed.Action
	}{{"reset", testbed.Reset}, {"lost reply", testbed.DropReply}, {"500", fail}, {"500", testbed.AfterLanding(nil, fail)}} {
		random := f.newRandom() // the proxy calls If under its lock
		inject(fault.name, testbed.Rule{Do: fault.do, If: func(r *testbed.Request) bool {
			if r.Is(testbed.Changes...) {
				return random.IntN(16) == 0
			}
			return random.IntN(100) == 0
		}})
	}
}

func (f *fleet) run() {
	const programsPerMachine, steps = 2, 90
	var programs sync.WaitGroup
	for _, m := range slices.Repeat(f.machines, programsPerMachine) {
		random := f.newRandom()
		programs.Go(func() {
			for range steps {
				if random.IntN(8) == 0 {
					f.recorder.useSDK(randomOp(random, history.Replace, history.Append, history.Remove))
				} else {
					f.useMount(m, random)
				}
			}
		})
	}
	done := make(chan struct{})
	go func() {
		programs.Wait()
		for _, m := range f.machines {
			m.Proxy.Heal()
		}
		close(done)
	}()
	for running := true; running; {
		select {
		case m := <-f.kills:
			m.Supervisor.KillWorker()
		case <-done:
			running = false
		}
	}
	f.check()
}

func randomOp(random *rand.Rand, kinds ...history.Kind) *history.Op {
	op := &history.Op{Kind: oneOf(random, kinds...), Name: oneOf(random, fleetNames...), Records: 2 + random.IntN(8)}
	switch {
	case op.Kind == history.List:
		op.Name = ""
	case op.Kind == history.Patch:
		op.Records = 1
	case op.Kind == history.Replace && random.IntN(8) == 0:
		// Large enough to be read in several requests, and in the long form to span blocks.
		op.Records = (mib + random.IntN(sized(mib, 9*mib))) / history.RecordSize
	}
	return op
}

func (f *fleet) useMount(m *machine, random *rand.Rand) {
	op := randomOp(random,
		history.Replace, history.Replace, history.Create, history.Save, history.Append, history.Append, history.Append,
		history.Patch, history.Remove, history.Read, history.Read, history.Read, history.Read, history.List, history.List)
	op.Client, op.WriteBack = m.name, m.writeBack
	if op.Kind != history.Read && op.Kind != history.List {
		m.changing[op.Name].Lock()
		defer m.changing[op.Name].Unlock()
	}
	f.recorder.begin(op)
	err := perform(op, m.Path(filepath.Join(fleetDir, op.Name)))
	op.End = f.recorder.tick()

	// Every fault is brief, so only another client can make a call fail. A close
	// or a rename may also fail because it cannot prove what landed.
	var errno syscall.Errno
	if errors.As(err, &errno) {
		op.Err = errno
	}
	conflict := errno == syscall.ESTALE || errno == syscall.ENOENT || errno == syscall.EEXIST && op.Kind == history.Create
	doubt := errno == syscall.EIO && (op.CloseFailed || op.Kind == history.Save)
	if err != nil && (op.Kind == history.List || !conflict && !doubt) {
		f.t.Errorf("no other client explains the failure of %v: %v\nits supervisor's log ends:\n%s", op, err, tail(m.Supervisor.Log(), 10))
	}
}

// perform does op at path, and fills in what it returned.
func perform(op *history.Op, path string) error {
	switch op.Kind {
	case history.Read:
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		data, err := io.ReadAll(file)
		op.Got = history.Parse(data)
		return errors.Join(err, file.Close())
	case history.List:
		entries, err := os.ReadDir(path)
		for _, entry := range entries {
			op.Names = append(op.Names, entry.Name())
		}
		return err
	case history.Remove:
		return syscall.Unlink(path)
	case history.Save:
		temporary := fmt.Sprint(path, ".", op.ID)
		if err := os.WriteFile(temporary, op.Content().Bytes(), 0o644); err != nil {
			return err
		}
		return syscall.Rename(temporary, path)
	}
	flags := map[history.Kind]int{
		history.Replace: os.O_CREATE | os.O_TRUNC, history.Create: os.O_CREATE | os.O_EXCL, history.Append: os.O_CREATE | os.O_APPEND,
	}
	file, err := os.OpenFile(path, os.O_WRONLY|flags[op.Kind], 0o644)
	if err != nil {
		return err
	}
	// Two writes, so that there is a moment at which half could be published.
	data := op.Content().Bytes()
	for half := range slices.Chunk(data, len(data)/2) {
		if _, err := file.Write(half); err != nil {
			return errors.Join(err, file.Close())
		}
	}
	err = file.Close()
	op.CloseFailed = err != nil
	return err
}

func (f *fleet) check() {
	var kept []history.Content
	for _, m := range f.machines {
		for _, id := range awaitOnlyKept(m.Supervisor) {
			// The export of an edit fails if its old version is gone, but still has the new bytes.
			file := filepath.Join(tempDir(f.t), "kept")
			m.Supervisor.Run("recover", "export", id, file)
			kept = append(kept, history.Parse([]byte(readOrEmpty(file))))
		}
	}
	h := f.recorder.history()
	h.Kept = kept

	counts := map[history.Rule]int{}
	for _, violation := range h.Check() {
		counts[violation.Rule]++
		if counts[violation.Rule] <= 2 {
			f.t.Errorf("%v\nafter:\n%s", violation, strings.Join(h.Before(violation, 14), "\n"))
		}
	}

	// A run in which calls mostly fail, or no fault strikes, proves nothing.
	failed, hits := 0, map[string]int{}
	for _, op := range h.Ops {
		if op.Err != nil {
			failed++
		}
	}
	wantAtMost(f.t, "the operations that failed", failed, len(h.Ops)/2)
	for name, faults := range f.faults {
		for _, fault := range faults {
			hits[name] += fault.Hits()
		}
		if hits[name] == 0 {
			f.t.Errorf("no request met a %s", name)
		}
	}
	f.t.Logf("%d operations, of which %d failed; %d versions; %d files kept; faults: %v; violations: %v",
		len(h.Ops), failed, len(h.Versions), len(kept), hits, counts)
}
