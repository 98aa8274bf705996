package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"blobfused/internal/testbed"
)

// installation is a copy of the binary that a test may replace.
type installation struct {
	t            testing.TB
	path, source string
}

// installFor makes s start from a copy of its binary. Its commands go back to the
// original once it has.
func installFor(s *Supervisor) installation {
	in := installation{s.t, filepath.Join(tempDir(s.t), "blobfused"), s.Binary}
	in.replace(`cp "$1" "$2"`)
	s.Binary = in.path
	s.Start()
	s.Binary = in.source
	return in
}

// replace puts in place, as a package manager would, the file $2 that a script
// makes from the good binary $1.
func (in installation) replace(script string) {
	in.t.Helper()
	shell("", script+`; chmod +x "$2"; mv "$2" "$3"`, in.source, in.path+".new", in.path).Must(in.t)
}

func (in installation) isRunBy(pid int) bool {
	running, err := os.Stat(fmt.Sprint("/proc/", pid, "/exe"))
	installed, _ := os.Stat(in.path)
	return err == nil && os.SameFile(running, installed)
}

func TestUpgradeKeepsThePidAndFailsNoCall(t *testing.T) {
	b := newBed(t)
	s := b.Supervisor
	in := installFor(s)
	m := b.Mount()
	open := m.Create("open")
	open.Write("one ")
	gate := testbed.NewGate()
	b.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Name: "d", Times: 1, Do: gate.HoldReply})
	blocked := shell(m.Dir, "mkdir d").Start(t)
	awaitHeld(t, gate)
	checking, late := testbed.NewGate(), tempDir(t)
	other := b.OtherContainer()
	other.Proxy.Inject(testbed.Rule{Times: 1, Do: checking.Hold})
	mounting := other.MountCommand(late, nil).Start(t)
	awaitHeld(t, checking)

	in.replace(`cp "$1" "$2"`)
	s.Configure("metrics-address: 127.0.0.1:0\n")
	s.Must("upgrade")

	status := s.Status()
	if status.PID != s.Process.PID || !in.isRunBy(status.PID) || !in.isRunBy(status.WorkerPID) || status.MetricsAddress == "" {
		t.Fatalf("the supervisor is not the new binary with the new settings: %+v", status)
	}
	for _, p := range []*Process{blocked, mounting} {
		if r := p.Wait(patience); r.Code != 0 {
			t.Fatal(r)
		}
	}
	open.Write("two ")

	in.replace(`cp "$1" "$2"`)
	s.Process.Signal(syscall.SIGHUP)
	eventually(t, patience, "the second upgrade", func() bool { return s.Status().Upgrades == 2 })
	open.Write("three")
	open.Close()
	b.Store.WantBlob("open", "one two three")
	wantEqual(t, "the new binary runs", in.isRunBy(status.PID), true)
	wantEqual(t, "the processes", len(s.processes()), 2)
	for _, file := range []string{"cmdline", "environ"} {
		if strings.Contains(readOrEmpty(fmt.Sprint("/proc/", status.PID, "/", file)), b.Store.Raw.Account.Key) {
			t.Errorf("the key is in the keeper's %s", file)
		}
	}
	wantEqual(t, "the exit status", s.Stop().Code, 0)
}

func TestUpgradesLeakNoDescriptor(t *testing.T) {
	m := mountEmpty(t)
	devices := func() (n int) {
		status := m.Supervisor.Status()
		for _, pid := range []int{status.PID, status.WorkerPID} {
			links, _ := filepath.Glob(fmt.Sprint("/proc/", pid, "/fd/*"))
			for _, link := range links {
				if target, _ := os.Readlink(link); target == "/dev/fuse" || strings.HasPrefix(target, "/memfd:blobfused-") {
					n++
				}
			}
		}
		return n
	}
	before := devices()
	for range 3 {
		m.Supervisor.Must("upgrade")
	}
	wantEqual(t, "the devices and memory files", devices(), before)
	m.Unmount()
	eventually(t, patience, "the mount's files to close", func() bool { return devices() == 0 })
}

func TestBinaryThatDoesNotStartLeavesTheOldOneServing(t *testing.T) {
	b := newBed(t)
	s := b.Supervisor
	in := installFor(s)
	m := b.Mount()
	f := m.Create("f")
	worker := s.Status().WorkerPID
	for script, cause := range map[string]string{
		`head -c 1000000 "$1" >"$2"`: "not a whole executable",
		`echo '#!/bin/sh' >"$2"`:     "not a whole executable",
		`cp /bin/false "$2"`:         "does not start",
		`cp /bin/true "$2"`:          "not a blobfused binary",
	} {
		in.replace(script)
		wantRefusal(t, s.Run("upgrade"), cause)
	}
	wantRefusal(t, s.Run("upgrade", "--binary", in.path+".missing"), "no such file")
	m.Write("binary", "text")
	wantRefusal(t, s.Run("upgrade", "--binary", m.Path("binary")), "copy it to a local disk")
	s.Configure("memory-mb: lots\n")
	wantRefusal(t, s.Run("upgrade", "--binary", in.source), "memory-mb")
	wantEqual(t, "the worker", s.Status().WorkerPID, worker)

	s.KillWorker() // the next one comes from the running binary, not from the broken file
	f.Write("text")
	f.Close()
	b.Store.WantBlob("f", "text")
}

func TestDrainingOutlivesAnUpgrade(t *testing.T) {
	m := mountEmpty(t, "--write-back")
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Reset})
	m.Write("f", "text")
	unmount := m.Supervisor.Command("unmount", m.Dir).Start(t)
	m.Supervisor.WantLogged("unmounted")
	m.Supervisor.Must("upgrade")
	m.Proxy.Heal()
	wantEqual(t, "the unmount's exit status", unmount.Wait(patience).Code, 0)
	m.Store.AwaitBlob(patience, "f", "text")
}
