package test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"blobfused/internal/config"
	"blobfused/internal/control"
)

// Supervisor is one state directory and whatever serves it. Set its fields
// before the first mount.
type Supervisor struct {
	Dir      string              // BLOBFUSED_STATE_DIR
	Binary   string              // with the race detector, unless changed
	Env      []string            // for every command, serve included
	User     *syscall.Credential // likewise
	OnDemand bool                // Bed.Mount leaves it to the command to start one

	// MayRestart allows a worker to die, and MayPanic a stack dump in the log.
	MayRestart, MayPanic bool

	Process *Process // the latest that Start started

	t      testing.TB
	mu     sync.Mutex
	served []*Process
	worker int // the first worker of Process
}

// newSupervisor starts nothing yet. At the end of the test it stops what runs,
// and checks the log.
func newSupervisor(t testing.TB) *Supervisor {
	t.Helper()
	s := &Supervisor{Dir: filepath.Join(tempDir(t), "state"), Binary: binary, t: t}
	check(t, os.Mkdir(s.Dir, 0o700))
	watchdog := time.AfterFunc(hangAfter, s.abort)
	t.Cleanup(func() {
		watchdog.Stop()
		s.stopOnDemand()
		s.checkLog()
	})
	return s
}

// Configure writes the operator's file.
func (s *Supervisor) Configure(yaml string) {
	s.t.Helper()
	check(s.t, os.WriteFile(filepath.Join(s.Dir, "config.yaml"), []byte(yaml), 0o644))
}

// Command is blobfused with these arguments, aimed at this supervisor.
func (s *Supervisor) Command(args ...string) Command {
	return Command{Args: append([]string{s.Binary}, args...), Env: append([]string{"BLOBFUSED_STATE_DIR=" + s.Dir}, s.Env...), User: s.User}
}

// Run runs blobfused, whatever its exit status.
func (s *Supervisor) Run(args ...string) Result {
	s.t.Helper()
	return s.Command(args...).Run(s.t)
}

// Must runs blobfused, which must succeed, and returns its output.
func (s *Supervisor) Must(args ...string) string {
	s.t.Helper()
	return s.Command(args...).Must(s.t)
}

// Start runs `blobfused serve` unless it is running, and waits until it answers.
func (s *Supervisor) Start() {
	s.t.Helper()
	if s.Process != nil && !s.Process.Exited() {
		return
	}
	p := s.serveCommand().Start(s.t)
	s.mu.Lock()
	s.Process, s.served, s.worker = p, append(s.served, p), 0
	s.mu.Unlock()
	s.t.Cleanup(func() { s.finish(p) })
	eventually(s.t, patience, "the supervisor to answer", func() bool {
		if p.Exited() {
			s.t.Fatalf("serve: %v", p.Wait(patience))
		}
		status, _ := s.TryStatus()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.worker = status.WorkerPID
		return s.worker != 0
	})
}

// Stop sends SIGTERM to what Start started, and waits for it.
func (s *Supervisor) Stop() Result {
	s.t.Helper()
	s.checkWorker()
	s.Process.Signal(syscall.SIGTERM)
	return s.Process.Wait(25*time.Second + patience)
}

// Kill ends keeper and worker with no warning to either, as a power cut would.
// Their mounts stay behind, dead.
func (s *Supervisor) Kill() {
	s.t.Helper()
	status := s.Status()
	check(s.t, syscall.Kill(status.PID, syscall.SIGSTOP))
	check(s.t, syscall.Kill(status.WorkerPID, syscall.SIGKILL))
	check(s.t, syscall.Kill(status.PID, syscall.SIGKILL))
	eventually(s.t, patience, "the supervisor to die", func() bool {
		return !alive(status.PID) && !alive(status.WorkerPID) && (s.Process == nil || s.Process.Exited())
	})
}

// KillWorker sends SIGKILL to the worker, and waits for the next.
func (s *Supervisor) KillWorker() {
	s.t.Helper()
	s.MayRestart = true
	old := s.Status().WorkerPID
	if old == 0 {
		s.t.Fatal("there is no worker to kill")
	}
	check(s.t, syscall.Kill(old, syscall.SIGKILL))
	eventually(s.t, patience, "a new worker", func() bool {
		status, _ := s.TryStatus()
		return status.WorkerPID != 0 && status.WorkerPID != old
	})
}

// TryStatus reports false if no supervisor answers.
func (s *Supervisor) TryStatus() (control.Status, bool) {
	s.t.Helper()
	status, err := s.askStatus()
	return status, err == nil
}

// Status fails the test if no supervisor answers.
func (s *Supervisor) Status() control.Status {
	s.t.Helper()
	status, err := s.askStatus()
	check(s.t, err)
	return status
}

// askStatus uses the socket, since tests poll and the command takes long to start.
// Only another user's supervisor needs the command, as the socket serves its owner alone.
func (s *Supervisor) askStatus() (status control.Status, err error) {
	s.t.Helper()
	defer s.translatePids(&status)
	if s.User != nil {
		r := s.Run("status", "--json")
		if r.Code != 0 {
			return status, errors.New(r.String())
		}
		err = json.Unmarshal([]byte(r.Stdout), &status)
		return status, err
	}
	ctx := context.Background() // cleanups ask too, after the test's context has ended
	client, err := control.Dial(ctx, config.Supervisor{RunDir: s.Dir})
	if err != nil {
		return status, err
	}
	return client.Status(ctx)
}

// Log is everything that the supervisors of this state directory have logged.
func (s *Supervisor) Log() string {
	var log strings.Builder
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.served {
		log.WriteString(p.Stdout() + p.Stderr())
	}
	files, _ := filepath.Glob(filepath.Join(s.Dir, "*.log*"))
	for _, file := range files {
		log.WriteString(readOrEmpty(file))
	}
	return log.String()
}

// WantLogged waits for a line of the log that has all the words, in any case.
func (s *Supervisor) WantLogged(words ...string) {
	s.t.Helper()
	eventually(s.t, 5*time.Second, "a log line with "+strings.Join(words, " and "), func() bool {
		return slices.ContainsFunc(strings.Split(strings.ToLower(s.Log()), "\n"), func(line string) bool {
			return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, strings.ToLower(word)) })
		})
	})
}

// Memory adds up a line of /proc/PID/status, such as VmHWM or VmRSS, for keeper
// and worker, in bytes.
func (s *Supervisor) Memory(field string) (total int64) {
	s.t.Helper()
	status := s.Status()
	for _, pid := range []int{status.PID, status.WorkerPID} {
		kB, err := strconv.ParseInt(strings.TrimSuffix(procStatus(pid, field), " kB"), 10, 64)
		check(s.t, err)
		total += kB * kib
	}
	return total
}

func procStatus(pid int, field string) string {
	_, rest, _ := strings.Cut(readOrEmpty("/proc/"+strconv.Itoa(pid)+"/status"), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// alive is false for a process that has ended, reaped or not.
func alive(pid int) bool {
	state := procStatus(pid, "State")
	return state != "" && (state[0] != 'Z' || procStatus(pid, "Threads") != "1")
}

func (s *Supervisor) checkWorker() {
	s.t.Helper()
	if status, ok := s.TryStatus(); ok && !s.MayRestart && status.WorkerRestarts > 0 {
		s.t.Errorf("the worker was restarted: %s", status.LastRestart)
	}
}

// finish ends p gently, so that its way out is raced too, but does not wait out
// the grace for uploads that a test has left stuck.
func (s *Supervisor) finish(p *Process) {
	if p.Exited() {
		return
	}
	s.checkWorker()
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.done:
	case <-time.After(5 * time.Second):
	}
}

// stopOnDemand ends a supervisor that a command started.
func (s *Supervisor) stopOnDemand() {
	if _, err := os.Stat(s.Binary); err != nil || len(s.served) > 0 && !s.OnDemand {
		return
	}
	status, ok := s.TryStatus()
	if !ok || status.PID <= 0 {
		return
	}
	keeper, err := os.FindProcess(status.PID)
	check(s.t, err)
	_ = keeper.Signal(syscall.SIGTERM)
	for deadline := time.Now().Add(5 * time.Second); alive(status.PID) && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	_ = keeper.Kill()
}

var (
	raced    = regexp.MustCompile(`WARNING: DATA RACE`)
	panicked = regexp.MustCompile(`panic: |fatal error: |SIGQUIT: `)
)

func (s *Supervisor) checkLog() {
	log := s.Log()
	at := raced.FindStringIndex(log)
	if at == nil && !s.MayPanic {
		at = panicked.FindStringIndex(log)
	}
	if at != nil {
		s.t.Errorf("the supervisor's log has:\n%.*s", sized(8000, 60000), log[at[0]:])
	} else if s.t.Failed() && log != "" {
		s.t.Logf("the supervisor's log ends:\n%s", tail(log, 20))
	}
}

// abort frees a test that hangs, leaving the worker's stacks in the log.
func (s *Supervisor) abort() {
	s.t.Errorf("the test has run for %v; aborting its mounts", hangAfter)
	s.mu.Lock()
	worker, p := s.worker, s.Process
	s.mu.Unlock()
	if p != nil && procStatus(worker, "PPid") == strconv.Itoa(p.PID) {
		_ = syscall.Kill(worker, syscall.SIGQUIT)
		time.Sleep(time.Second)
	}
	abortMountsBelow(os.TempDir())
}
