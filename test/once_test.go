package test

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

// A call can run twice: a new worker replays it, and the kernel repeats one that
// gets ESTALE. These tests let a call's change land, let someone else write the
// file, and only then take the reply away. The later write must stay.

// landedCall is a call that changes "f", on a container that also holds "new".
type landedCall struct {
	hierarchical bool
	noFile       bool         // there is no "f" before the call
	at           testbed.Kind // the request whose reply is taken away
	call         func(m *Mount) error
	leaves       string // in "f"
	renames      bool
	unproved     error // the call's result if nothing proves that it landed
}

func landedRename(c landedCall) landedCall {
	c.call = func(m *Mount) error { return syscall.Rename(m.Path("new"), m.Path("f")) }
	c.leaves, c.renames, c.unproved = "new", true, syscall.EIO
	return c
}

func landedTruncation(size int64) landedCall {
	truncate := func(m *Mount) error { return syscall.Truncate(m.Path("f"), size) }
	return landedCall{at: testbed.Put, call: truncate, leaves: "old"[:size], unproved: syscall.EIO}
}

var landedCalls = map[string]landedCall{
	"rename onto a file":    landedRename(landedCall{at: testbed.Commit}),
	"rename to a new name":  landedRename(landedCall{at: testbed.Copy, noFile: true}),
	"rename, at its delete": landedRename(landedCall{at: testbed.Delete}),
	"rename on a Data Lake": landedRename(landedCall{at: testbed.Rename, hierarchical: true}),
	"truncate":              landedTruncation(1),
	"truncate to nothing":   landedTruncation(0),
	"unlink":                {at: testbed.Delete, call: func(m *Mount) error { return syscall.Unlink(m.Path("f")) }},
	"overwrite": {
		at: testbed.Put, leaves: "ours", unproved: syscall.ESTALE,
		call: func(m *Mount) error { return os.WriteFile(m.Path("f"), []byte("ours"), 0o644) },
	},
}

func twoMachines(t *testing.T, hierarchical bool) (m, other *Mount) {
	here := newBed(t)
	there := here.Elsewhere()
	if hierarchical {
		here.Proxy.ActHierarchical()
		there.Proxy.ActHierarchical()
	}
	return here.Mount(), there.Mount()
}

// loseReply makes a call, runs meanwhile once its first request of a kind has landed,
// and then kills the worker or resets the connection.
func loseReply(m *Mount, at testbed.Kind, kill bool, call func() error, meanwhile func()) error {
	landed, resume := make(chan struct{}), make(chan struct{})
	m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{at}, Times: 1, Do: testbed.AfterLanding(func(*testbed.Request) {
		close(landed)
		select {
		case <-resume:
		case <-m.t.Context().Done():
		}
	}, testbed.Reset)})
	done := make(chan error, 1)
	go func() { done <- call() }()
	select {
	case <-landed:
	case err := <-done:
		m.t.Fatalf("the call ended with no %s request: %v", at, err)
	}
	meanwhile()
	if kill {
		m.Supervisor.KillWorker()
	}
	close(resume)
	return <-done
}

func (c landedCall) run(t *testing.T, kill bool, meanwhile func(other *Mount)) (*Mount, error) {
	m, other := twoMachines(t, c.hierarchical)
	if !c.noFile {
		m.Store.Put("f", "old")
	}
	m.Write("new", "new")
	return m, loseReply(m, c.at, kill, func() error { return c.call(m) }, func() { meanwhile(other) })
}

func eachLoss(t *testing.T, test func(t *testing.T, kill bool)) {
	t.Run("lost reply", func(t *testing.T) { test(t, false) })
	t.Run("killed worker", func(t *testing.T) { test(t, true) })
}

func eachLandedCall(t *testing.T, test func(t *testing.T, c landedCall, kill bool)) {
	for name, c := range landedCalls {
		t.Run(name, func(t *testing.T) { eachLoss(t, func(t *testing.T, kill bool) { test(t, c, kill) }) })
	}
}

func TestCallThatLandedLeavesALaterAppend(t *testing.T) {
	eachLandedCall(t, func(t *testing.T, c landedCall, kill bool) {
		m, err := c.run(t, kill, func(other *Mount) { other.Sh(`printf " theirs" >>f`) })
		check(t, err)
		want := map[string]string{"f": c.leaves + " theirs"}
		if !c.renames {
			want["new"] = "new"
		}
		m.Store.WantBlobs(want)
		m.Supervisor.Must("refresh", m.Dir)
		m.WantFile("f", want["f"])
	})
}

// Another tool erases the blob's history, so nothing proves that the change landed.
func TestCallThatMayHaveLandedLeavesAnotherToolsWrite(t *testing.T) {
	eachLandedCall(t, func(t *testing.T, c landedCall, kill bool) {
		m, err := c.run(t, kill, func(other *Mount) { other.Store.Put("f", "theirs, from another tool") })
		m.Store.WantBlob("f", "theirs, from another tool")
		want := c.unproved
		if c.at == testbed.Delete && !kill { // the worker knows that all before the delete has landed
			want = nil
		}
		if !errors.Is(err, want) {
			t.Errorf("the call gave %v, want %v", err, want)
		}
	})
}

func renaming(m *Mount, from, to string) func() error {
	return func() error { return syscall.Rename(m.Path(from), m.Path(to)) }
}

func TestRenameThatLandedLeavesTheNextFileOfTheOldName(t *testing.T) {
	for at, hierarchical := range map[testbed.Kind]bool{testbed.Delete: false, testbed.Rename: true} {
		eachLoss(t, func(t *testing.T, kill bool) {
			m, other := twoMachines(t, hierarchical)
			m.Write("log", "first")
			err := loseReply(m, at, kill, renaming(m, "log", "log.1"), func() {
				other.Rename("log.1", "archived")
				other.Write("log", "second")
			})
			if hierarchical || kill {
				wantErr(t, "rename", err, syscall.EIO)
			} else {
				check(t, err)
			}
			m.Store.WantBlobs(map[string]string{"archived": "first", "log": "second"})
		})
	}
}

// The first rename's copy has the token that the second's will have.
func TestReplayedRenameIsNotMistakenForAnEarlierOneThatFailed(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "old", "new": "precious"})
	m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Delete}, Do: testbed.Fail(403, "AuthorizationPermissionMismatch")})
	wantErr(t, "the first rename", renaming(m, "new", "f")(), syscall.EACCES)
	m.Proxy.Heal()
	m.Write("f", "junk")

	gate := holdAt(m, testbed.Rule{Kinds: []testbed.Kind{testbed.Commit}, Times: 1}, false)
	done := make(chan error, 1)
	go func() { done <- renaming(m, "new", "f")() }()
	awaitGate(t, gate)
	m.Supervisor.KillWorker()
	check(t, <-done)
	m.Store.WantBlobs(map[string]string{"f": "precious"})
}

func TestDirectoryRenameGoesOnAfterAnAppendToItsCopy(t *testing.T) {
	eachLoss(t, func(t *testing.T, kill bool) {
		m, other := twoMachines(t, false)
		m.Store.Put("d/a", "a")
		check(t, loseReply(m, testbed.Copy, kill, renaming(m, "d", "e"), func() { other.Sh(`printf " theirs" >>e/a`) }))
		m.Store.WantBlobs(map[string]string{"e/a": "a theirs"})
		m.WantFile("e/a", "a theirs")
	})
}

func wantStoredMode(m *Mount, name string, want uint32) {
	m.t.Helper()
	wantEqual(m.t, "the stored mode", m.Store.Stat(name).Meta["permissions"], fmt.Sprint(syscall.S_IFREG|want))
}

func TestChmodThatLandedLeavesALaterOne(t *testing.T) {
	eachLoss(t, func(t *testing.T, kill bool) {
		m, other := twoMachines(t, false)
		m.Write("f", "text")
		err := loseReply(m, testbed.SetMetadata, kill, func() error { return os.Chmod(m.Path("f"), 0o666) }, func() { other.Sh(`chmod 600 f`) })
		if kill {
			wantErr(t, "chmod", err, syscall.EIO)
		} else {
			check(t, err)
		}
		wantStoredMode(m, "f", 0o600)
	})
}

func TestChmodFollowsAnotherMachinesChmodOfTheSameVersion(t *testing.T) {
	m, other := twoMachines(t, false)
	m.Write("f", "text")
	other.Sh(`chmod 666 f`)
	check(t, os.Chmod(m.Path("f"), 0o600))
	wantStoredMode(m, "f", 0o600)
}

// The replay works out another time, and must still know the first run's change for its own.
func TestTouchThatLandedSurvivesAWorkerKill(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "text"})
	touch := func() error { return unix.UtimesNano(m.Path("f"), nil) }
	check(t, loseReply(m, testbed.SetMetadata, true, touch, func() {}))
	if m.Store.Stat("f").Meta["modtime"] == "" {
		t.Errorf("no time is stored: %v", m.Store.Stat("f").Meta)
	}
}
