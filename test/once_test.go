package test

import (
	"errors"
	"os"
	"syscall"
	"testing"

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

// run makes the call, runs meanwhile on another machine once the change has landed,
// and then kills the worker or resets the connection.
func (c landedCall) run(t *testing.T, kill bool, meanwhile func(other *Mount)) (*Mount, error) {
	here := newBed(t)
	there := here.Elsewhere()
	if c.hierarchical {
		here.Proxy.ActHierarchical()
		there.Proxy.ActHierarchical()
	}
	if !c.noFile {
		here.Store.Put("f", "old")
	}
	m, other := here.Mount(), there.Mount()
	m.Write("new", "new")

	landed, resume := make(chan struct{}), make(chan struct{})
	m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{c.at}, Times: 1, Do: testbed.AfterLanding(func(*testbed.Request) {
		close(landed)
		select {
		case <-resume:
		case <-t.Context().Done():
		}
	}, testbed.Reset)})
	done := make(chan error, 1)
	go func() { done <- c.call(m) }()
	select {
	case <-landed:
	case err := <-done:
		t.Fatalf("the call ended with no %s request: %v", c.at, err)
	}
	meanwhile(other)
	if kill {
		m.Supervisor.KillWorker()
	}
	close(resume)
	return m, <-done
}

func eachLandedCall(t *testing.T, test func(t *testing.T, c landedCall, kill bool)) {
	for name, c := range landedCalls {
		for fault, kill := range map[string]bool{"lost reply": false, "killed worker": true} {
			t.Run(name+"/"+fault, func(t *testing.T) { test(t, c, kill) })
		}
	}
}

func TestCallThatLandedLeavesALaterAppend(t *testing.T) {
	eachLandedCall(t, func(t *testing.T, c landedCall, kill bool) {
		m, err := c.run(t, kill, func(other *Mount) {
			f := other.Open("f", os.O_WRONLY|os.O_APPEND|os.O_CREATE)
			f.Write(" theirs")
			f.Close()
		})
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
