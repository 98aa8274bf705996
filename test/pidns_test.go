package test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"blobfused/internal/control"
)

// A supervisor in a container, as under a CSI driver, cannot see its callers: FUSE
// gives it the pid 0 for each. The promises must hold there too, so the tests of
// file semantics run a second time with every supervisor in a pid namespace of
// its own.

var pidns = flag.Bool("pidns", false, "run each supervisor in a pid namespace of its own")

// These choose the tests for the second run, by "FILE:TEST".
var (
	// The long form takes every test but those that are about the supervisor's own
	// processes, its installation or its costs. What /proc says may save requests.
	notFileSemantics = regexp.MustCompile(
		`^(budget|compat|csi|docs|doctor|flex|growth|identity|mounts|price|release|supervisor|takeover|upgrade)\w*:`)
	// The usual form takes those in which it can matter who the caller is: opens
	// that race or follow a change, closes, and signals.
	dependsOnCaller = regexp.MustCompile(
		`^(concurrent|conflict|freshness|killed|open|pidns|reopen):|:Test(Posix|ModelWithDefaults|FleetOfTwo|Harmless|ToolGit|ToolEditors|ReadOnly)`)
)

// testsForPidNamespace returns the names of the tests that run a second time.
func testsForPidNamespace() (names []string) {
	declaration := regexp.MustCompile(`(?m)^func (Test\w+)\(t `)
	files, _ := filepath.Glob("*_test.go") // the pattern is valid
	for _, file := range files {
		for _, match := range declaration.FindAllStringSubmatch(readOrEmpty(file), -1) {
			id := strings.TrimSuffix(file, "_test.go") + ":" + match[1]
			if dependsOnCaller.MatchString(id) || long && !notFileSemantics.MatchString(id) {
				names = append(names, match[1])
			}
		}
	}
	return names
}

// The two promises that need the supervisor to see its caller. There are no others.
const (
	inheritedCloseCommitsNothing = "closing an inherited descriptor commits"
	killedCallerEndsAtOnce       = "a killed caller waits for its call"
)

// needsToSeeCaller skips a test of one of those promises under -pidns.
func needsToSeeCaller(t testing.TB, promise string) {
	t.Helper()
	if *pidns {
		t.Skip("with the supervisor in another pid namespace, " + promise)
	}
}

// sharingMounts wraps a test's process for -pidns. A supervisor needs a /proc of
// its own, and so a mount namespace; its mounts reach the test because TMPDIR is
// shared. The copies of other tests' mounts go first, or they would stay busy.
var sharingMounts = []string{"unshare", "--mount", "--propagation=private", "sh", "-ec", `
umount --all --lazy --quiet --no-canonicalize --types fuse.blobfused || true
mount --bind "$TMPDIR" "$TMPDIR"
mount --make-shared "$TMPDIR"
exec "$@"`, "sh"}

// serveCommand is `blobfused serve`, under -pidns as the first process of a namespace.
func (s *Supervisor) serveCommand() Command {
	c := s.Command("serve")
	if *pidns {
		c = scripted(c, `mount -t proc proc /proc; exec "$@"`)
		c.Cloneflags = syscall.CLONE_NEWPID | syscall.CLONE_NEWNS
	}
	return c
}

// translatePids replaces the pids that a supervisor knows itself by with those of
// the test's namespace. A worker that has just ended gets 0.
func (s *Supervisor) translatePids(status *control.Status) {
	if !*pidns || status.PID != 1 { // a supervisor that a command started shares our namespace
		return
	}
	s.mu.Lock()
	keeper := s.Process.PID
	s.mu.Unlock()
	worker := status.WorkerPID
	status.PID, status.WorkerPID = keeper, 0
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range dirs {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if procStatus(pid, "PPid") == strconv.Itoa(keeper) && strings.HasSuffix(procStatus(pid, "NSpid"), fmt.Sprint("\t", worker)) {
			status.WorkerPID = pid
		}
	}
}

func TestSupervisorSeesItsCallersUnlessInAPidNamespace(t *testing.T) {
	m := mountEmpty(t)
	worker := m.Supervisor.Status().WorkerPID
	_, err := os.Stat(fmt.Sprint("/proc/", worker, "/root/proc/", os.Getpid(), "/task"))
	wantEqual(t, "whether the worker's /proc shows the test", err == nil, !*pidns)
	m.Supervisor.KillWorker()
	m.Write("f", "text")
	m.Store.WantBlob("f", "text")
}
