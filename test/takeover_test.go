package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/control"
	"blobfused/internal/testbed"
)

// signalWorker returns the pid of the worker that it signals.
func (s *Supervisor) signalWorker(signal syscall.Signal) int {
	s.t.Helper()
	s.MayRestart = true
	var pid int
	eventually(s.t, patience, "a worker", func() bool {
		pid = s.Status().WorkerPID
		return pid != 0
	})
	check(s.t, syscall.Kill(pid, signal))
	return pid
}

func (s *Supervisor) journalByName() map[string]control.JournalEntry {
	s.t.Helper()
	var entries []control.JournalEntry
	check(s.t, json.Unmarshal([]byte(s.Must("recover", "list", "--json")), &entries))
	byName := map[string]control.JournalEntry{}
	for _, e := range entries {
		byName[e.Name] = e
	}
	return byName
}

func TestOpenFilesAndWorkingDirectoriesOutliveTheWorker(t *testing.T) {
	needRoot(t)
	big := noise(1, 3*mib)
	m := mountWith(t, map[string]string{"dir/big": big, "dir/doomed": "still here"})
	bound := tempDir(t)
	check(t, unix.Mount(m.Path("dir"), bound, "", unix.MS_BIND, ""))
	reader, doomed, writer := m.Open("dir/big", os.O_RDONLY), m.Open("dir/doomed", os.O_RDONLY), m.Create("dir/new")
	wantText(t, "the start", reader.ReadAt(0, 100), big[:100])
	m.Remove("dir/doomed")
	writer.Write("one ")
	resume := filepath.Join(tempDir(t), "resume")
	sitter := shell(m.Path("dir"), `echo ready; until [ -e "$1" ]; do sleep 0.05; done; env pwd -P; ls`, resume).Start(t)
	awaitOutput(t, sitter, "ready")

	m.Supervisor.KillWorker()

	wantText(t, "the open file", reader.ReadAll(), big)
	wantText(t, "the unlinked file", doomed.ReadAll(), "still here")
	writer.Write("two")
	wantText(t, "the draft", readOrEmpty(bound+"/new"), "one two")
	writer.Close()
	check(t, os.WriteFile(resume, nil, 0o644))
	wantText(t, "the shell's output", sitter.Wait(patience).Stdout, "ready\n"+m.Path("dir")+"\nbig\nnew\n")
	m.Store.WantBlobs(map[string]string{"dir/big": big, "dir/new": "one two"})
	wantEqual(t, "the restarts", m.Supervisor.Status().WorkerRestarts, 1)
	m.Supervisor.WantLogged("worker is gone", "SIGKILL")
}

func TestCallsInFlightOutliveTheWorker(t *testing.T) {
	m := mountEmpty(t)
	for _, landed := range []bool{false, true} {
		for i, step := range []struct {
			script string
			at     []testbed.Kind
		}{
			{"mkdir d", testbed.Changes},
			{`python3 -I -c 'f = open("d/f", "x"); f.write("text"); f.close()'`, testbed.Changes},
			{"chmod 600 d/f", testbed.Changes},
			{"ln -s f d/link", testbed.Changes},
			{"mv d/f d/g", []testbed.Kind{testbed.Copy}},
			{"mv d/g d/f", []testbed.Kind{testbed.Delete, testbed.Batch}},
			{"mv d e", []testbed.Kind{testbed.Copy}},
			{"mv e d", []testbed.Kind{testbed.Delete, testbed.Batch}},
			{`[ "$(cat d/link) $(stat -c %a d/f)" = "text 600" ]; rm d/link`, testbed.Changes},
			{"rm d/f", testbed.Changes},
			{"rmdir d", testbed.Changes},
		} {
			gate := testbed.NewGate()
			hold := gate.HoldReply
			if !landed {
				hold = func(w http.ResponseWriter, r *testbed.Request, _ http.Handler) { // and then it is lost
					gate.Hold(w, r, http.NotFoundHandler())
				}
			}
			m.Proxy.Inject(testbed.Rule{Kinds: step.at, Times: 1, Do: hold})
			p := shell(m.Dir, step.script).Start(t)
			awaitHeld(t, gate)
			m.Supervisor.KillWorker()
			gate.Open()
			if r := p.Wait(patience); r.Code != 0 {
				t.Fatalf("%s, landed=%v: %v", step.script, landed, r)
			}
			if i == 7 {
				wantEqual(t, "the blobs", m.Store.Names(), []string{"d", "d/f", "d/link"})
			}
		}
		wantEqual(t, "the blobs left", len(m.Store.Names()), 0)
	}
}

func TestWorkerKilledInANotificationIsReplaced(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "old"})
	sibling := m.Mount()
	m.WantFile("f", "old")
	sibling.WantFile("f", "old")
	// The mkdir holds the directory's lock, which the news of f's removal then waits for.
	gate := testbed.NewGate()
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Name: "d", Times: 1, Do: gate.HoldReply})
	mkdir := shell("", `mkdir "$1"`, m.Path("d")).Start(t)
	awaitHeld(t, gate)
	remove := shell("", `rm "$1"`, sibling.Path("f")).Start(t)
	old := m.Supervisor.Status().WorkerPID
	eventually(t, patience, "a notification to block", func() bool {
		calls, _ := filepath.Glob(fmt.Sprint("/proc/", old, "/task/*/syscall"))
		return slices.ContainsFunc(calls, func(file string) bool {
			return strings.HasPrefix(readOrEmpty(file), fmt.Sprint(unix.SYS_WRITEV, " "))
		})
	})

	m.Supervisor.signalWorker(syscall.SIGKILL)

	for _, p := range []*Process{mkdir, remove} {
		if r := p.Wait(patience); r.Code != 0 {
			t.Fatal(r)
		}
	}
	eventually(t, patience, "the old worker to be reaped", func() bool { return procStatus(old, "State") == "" })
	if strings.Contains(m.Supervisor.Log(), "stuck in the kernel") {
		t.Error("the keeper waited for a thread that could do no harm")
	}
	eventually(t, 5*time.Second, "the removal to show", func() bool {
		_, err := os.Lstat(m.Path("f"))
		return os.IsNotExist(err)
	})
}

func TestStoppedWorkerIsReplaced(t *testing.T) {
	m := mountEmpty(t)
	f := m.Create("f")
	f.Write("one ")
	old := m.Supervisor.signalWorker(syscall.SIGSTOP)
	f.Write("two")
	f.Close()
	m.Store.WantBlob("f", "one two")
	m.Supervisor.WantLogged("worker is gone", "stopped by a signal")
	if alive(old) {
		t.Error("the stopped worker is still there")
	}
}

func TestUnmountDoesNotWaitForAStoppedWorker(t *testing.T) {
	m := mountEmpty(t)
	m.Create("f").Write("text")
	m.Supervisor.signalWorker(syscall.SIGSTOP)
	start := time.Now()
	m.Unmount()
	wantAtMost(t, "the unmount", time.Since(start), 10*time.Second)
	m.Store.AwaitBlob(patience, "f", "text")
}

func TestCrashLoopBacksOffAndIsExplained(t *testing.T) {
	m := mountEmpty(t)
	m.Supervisor.MayPanic = true
	f := m.Create("f")
	for i := range 4 {
		f.Write("x")
		m.Supervisor.signalWorker(syscall.SIGABRT)
		eventually(t, patience, "the restart", func() bool { return m.Supervisor.Status().WorkerRestarts == i+1 })
	}
	f.Close()
	m.Store.WantBlob("f", "xxxx")
	var pauses []string
	for _, match := range regexp.MustCompile(`worker is gone.*SIGABRT.* after=(\S+)`).FindAllStringSubmatch(m.Supervisor.Log(), -1) {
		pauses = append(pauses, match[1])
	}
	wantEqual(t, "the pauses", pauses, []string{"0s", "100ms", "200ms", "400ms"})
	m.Supervisor.WantLogged("worker output", "goroutine ")
	if text := m.Supervisor.Must("status"); !strings.Contains(text, "SIGABRT") {
		t.Errorf("status does not give the cause:\n%s", text)
	}
}

func TestDrainingOutlivesTheWorker(t *testing.T) {
	m := mountEmpty(t)
	m.Create("f").Write("text")
	m.Proxy.BlackHole()
	m.Unmount()
	m.Supervisor.KillWorker()
	wantEqual(t, "the state", m.Status().State, control.StateDraining)
	m.Proxy.Heal()
	m.Store.AwaitBlob(patience, "f", "text")
	m.Supervisor.awaitNoMounts()
}

func TestKilledKeeperTakesItsWorkerAndItsMountsAreCleared(t *testing.T) {
	b := newBed(t)
	first, second, third := b.Mount(), b.Mount(), b.Mount()
	worker := b.Supervisor.signalWorker(syscall.SIGSTOP) // so that it cannot leave by itself
	b.Supervisor.Process.Signal(syscall.SIGKILL)
	eventually(t, patience, "the worker to die", func() bool { return !alive(worker) && b.Supervisor.Process.Exited() })
	wantErr(t, "statfs", unix.Statfs(first.Dir, new(unix.Statfs_t)), syscall.ENOTCONN)

	first.Unmount() // with no supervisor
	wantEqual(t, "the processes", len(b.Supervisor.processes()), 0)
	b.Elsewhere().MountAt(second.Dir, nil).Write("f", "text")
	b.Supervisor.Start()
	if isMounted(third.Dir) {
		t.Error("a dead mount is left")
	}
	second.WantFile("f", "text") // another supervisor's mount at a recorded path stays
}

func TestJournalAfterEverythingIsKilled(t *testing.T) {
	m := mountWith(t, map[string]string{"edited": "good"}, "--write-back")
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Reset})
	m.Write("closed", "whole")
	for _, name := range []string{"edited", "wanted", "unwanted"} {
		m.Create(name).Write("half of " + name)
	}
	m.Supervisor.Kill()
	m.Proxy.Heal()

	s := m.Supervisor
	s.OnDemand = true
	entries := s.journalByName() // this starts a supervisor
	wantEqual(t, "the number of entries", len(entries), 4)
	wantEqual(t, "the closed file", entries["closed"].State, "pending")
	wantEqual(t, "the open file", entries["edited"].State, "kept")
	if isMounted(m.Dir) {
		t.Error("the dead mount is left")
	}
	if text := s.Must("recover"); !regexp.MustCompile(entries["edited"].ID + ` +kept .* edited +14 B`).MatchString(text) {
		t.Errorf("the list is:\n%s", text)
	}
	file := filepath.Join(tempDir(t), "saved")
	s.Must("recover", "export", entries["edited"].ID, file)
	wantRefusal(t, s.Run("recover", "export", entries["wanted"].ID, file), "exists")
	wantText(t, "the export", readOrEmpty(file), "half of edited")
	wantText(t, "the export to stdout", s.Must("recover", "export", entries["wanted"].ID, "-"), "half of wanted")
	wantRefusal(t, s.Run("recover", "export", "nonsense", file+"2"), "no entry")
	_, err := os.Stat(file + "2")
	wantErr(t, "a failed export's file", err, syscall.ENOENT)
	wantRefusal(t, s.Run("recover", "retry", entries["wanted"].ID), "writable mount")

	m.MountAt(m.Dir, nil)
	m.Store.AwaitBlob(patience, "closed", "whole")
	m.Store.WantBlobs(map[string]string{"closed": "whole", "edited": "good"})
	s.Must("recover", "export", entries["edited"].ID, m.Path("copy"))
	s.Must("recover", "retry", entries["wanted"].ID)
	s.Must("recover", "discard", entries["edited"].ID, entries["unwanted"].ID)
	m.Store.WantBlobs(map[string]string{"closed": "whole", "edited": "good", "copy": "half of edited", "wanted": "half of wanted"})
	eventually(t, patience, "an empty journal", func() bool { return len(s.journalByName()) == 0 })
}

func TestHalfDoneDirectoryRenameIsFinishedAfterEverythingIsKilled(t *testing.T) {
	before, after := map[string]string{}, map[string]string{}
	for i := range 10 {
		before[fmt.Sprint("old/", i)], after[fmt.Sprint("new/", i)] = fmt.Sprint(i), fmt.Sprint(i)
	}
	eachSkew(t, func(t *testing.T, b *Bed) {
		b.Store.PutAll(before)
		m := b.Mount()
		stalled := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Copy}, Skip: 4, Do: testbed.Stall})
		shell(m.Dir, "mv old new").Start(t)
		eventually(t, patience, "a copy to stall", func() bool { return stalled.Hits() > 0 })
		m.Supervisor.Kill()
		m.Proxy.Heal()
		m.Mount()
		eventually(t, patience, "an empty journal", func() bool { return len(m.Supervisor.journalByName()) == 0 })
		m.Store.WantBlobs(after)
	})
}
