// Package test checks the blobfused binary from outside, on real mounts.
//
// TestMain builds the binary with the race detector, and runs each top-level test
// in a process of its own, several at a time, each on its own Azurite. So tests
// need no t.Parallel, and may change the umask or the environment.
//
// A test begins with newBed, or mountEmpty for short. It fails if the supervisor
// reports a data race or a panic, or replaces its worker unasked.
//
// Every close of a descriptor commits its file, and a forked child closes all
// that it inherits. Start programs through Command, whose children inherit none.
//
// BLOBFUSED_LONG=1 chooses the larger sizes. Every test here is an integration
// test, so -short runs none. -pidns puts each supervisor in another pid namespace;
// a run of the whole package repeats the tests of file semantics in that way.
package test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

// What the first process tells each test's process.
const (
	envBin     = "BLOBFUSED_TEST_BIN"
	envAzurite = "BLOBFUSED_TEST_AZURITE"
)

var (
	long    = os.Getenv("BLOBFUSED_LONG") == "1"
	azurite = &testbed.Azurite{URL: os.Getenv(envAzurite)}
	binary  = filepath.Join(os.Getenv(envBin), "race", "blobfused")
)

var givenBinary = flag.String("binary", "", "the absolute path of a blobfused to test, in place of this checkout's")

// sized chooses between the usual form of a test and the long one.
func sized[T any](short, large T) T {
	if long {
		return large
	}
	return short
}

// hangAfter is how long a test may run before its mounts are aborted.
var hangAfter = sized(8*time.Minute, time.Hour)

// raceOptions spares each instrumented process a second's sleep at its exit.
const raceOptions = "GORACE=atexit_sleep_ms=0"

func TestMain(m *testing.M) {
	flag.Parse()
	if testing.Short() {
		return
	}
	if azurite.URL != "" || flagValue("list") != "" {
		syscall.Umask(0o022)
		startSpawner()
		os.Exit(m.Run())
	}
	if err := runEach(); err != nil {
		fmt.Printf("%v\nFAIL\n", err)
		os.Exit(1)
	}
	fmt.Println("PASS")
}

func flagValue(name string) string { return flag.Lookup("test." + name).Value.String() }

func runEach() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	top, below, _ := strings.Cut(flagValue("run"), "/")
	listed, err := exec.Command(os.Args[0], "-test.list=(?:"+top+")").Output()
	if err != nil {
		return fmt.Errorf("cannot list the tests: %w", err)
	}
	names := regexp.MustCompile(`(?m)^Test\w+$`).FindAllString(string(listed), -1)
	if len(names) == 0 {
		fmt.Println("testing: warning: no tests to run")
		return nil
	}

	root, err := os.MkdirTemp("", "bft")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(root) }()
	if err := os.Chmod(root, 0o755); err != nil { // some tests act as another user
		return err
	}
	// Many tests wait out a deadline, so more run at once than there are cores.
	parallel, _ := strconv.Atoi(flagValue("parallel"))
	if !slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.parallel") }) {
		parallel = min(3*parallel, 6)
	}
	runs := planRuns(names)
	parallel = min(parallel, len(runs))

	servers := make(chan *ownAzurite, parallel)
	var setUp errgroup.Group
	setUp.Go(func() error { return build(filepath.Join(root, "race", "blobfused"), "1", "-race") })
	for range parallel {
		server := &ownAzurite{}
		defer server.close()
		servers <- server
		setUp.Go(server.ready)
	}
	if err := setUp.Wait(); err != nil {
		return err
	}

	var (
		tests    errgroup.Group
		printing sync.Mutex
		failures atomic.Int32
	)
	tests.SetLimit(parallel)
	for i, run := range runs {
		name := run.name
		tests.Go(func() error {
			if ctx.Err() != nil || failures.Load() > 0 && flagValue("failfast") == "true" {
				return ctx.Err()
			}
			server := <-servers
			defer func() { servers <- server }()
			if err := server.ready(); err != nil {
				return err
			}
			pattern := strings.TrimSuffix("^"+name+"$/"+below, "/")
			env := []string{envBin + "=" + root, envAzurite + "=" + server.URL}
			if run.pidns && !*pidns { // the second run is about semantics, and the first has had the large sizes
				env = append(env, "BLOBFUSED_LONG=0")
			}
			output, err := runAlone(ctx, pattern, run.pidns, filepath.Join(root, strconv.Itoa(i)), env...)
			printing.Lock()
			defer printing.Unlock()
			fmt.Print(verdict.ReplaceAllString(output, ""))
			if err != nil {
				failures.Add(1)
				if !strings.Contains(output, "--- FAIL: "+name) {
					fmt.Printf("--- FAIL: %s (%v)\n", name, err)
				}
				if run.pidns {
					fmt.Printf("    (%s failed with -pidns)\n", name)
				}
			}
			return nil
		})
	}
	if err := tests.Wait(); err != nil || failures.Load() == 0 {
		return err
	}
	return fmt.Errorf("%d of %d tests failed", failures.Load(), len(runs))
}

// ownAzurite serves one test at a time. Azurite is one thread, which another test's
// large blob or listing would hold up for longer than a mount's deadline.
type ownAzurite struct {
	*testbed.Azurite
	started time.Time
}

// ready starts a new Azurite if there is none, or to be rid of the old one's garbage.
func (a *ownAzurite) ready() error {
	if a.Azurite != nil && time.Since(a.started) < 8*time.Minute {
		return nil
	}
	a.close()
	a.started = time.Now()
	server, err := testbed.StartAzurite(testbed.AzuriteOptions{OnDisk: long, KeepGarbage: true})
	if err == nil {
		a.Azurite = server
	}
	return err
}

func (a *ownAzurite) close() {
	if a.Azurite != nil {
		a.Close()
		a.Azurite = nil
	}
}

// plannedRun is one process of one test.
type plannedRun struct {
	name  string
	pidns bool
}

func planRuns(names []string) (runs []plannedRun) {
	for _, name := range names {
		runs = append(runs, plannedRun{name, *pidns})
	}
	if flagValue("run") != "" || testrun.SkipsSlow() {
		return runs
	}
	if *pidns { // only the second run
		runs = nil
	}
	for _, name := range testsForPidNamespace() {
		runs = append(runs, plannedRun{name, true})
	}
	return runs
}

var verdict = regexp.MustCompile("(?m)^\x16?(PASS|FAIL)\n")

// runAlone runs one test with dir as its TMPDIR, and clears up whatever it leaves.
func runAlone(ctx context.Context, pattern string, pidns bool, dir string, env ...string) (string, error) {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	output, err := os.Create(dir + ".out")
	if err != nil {
		return "", err
	}
	defer func() { _ = output.Close() }()

	count, _ := strconv.Atoi(flagValue("count"))
	ctx, cancel := context.WithTimeout(ctx, time.Duration(count)*hangAfter+time.Minute)
	defer cancel()
	args := slices.DeleteFunc(slices.Clone(os.Args), func(arg string) bool { return strings.HasPrefix(arg, "-test.testlogfile") })
	args = append(args, "-test.run="+pattern)
	if pidns {
		args = slices.Concat(sharingMounts, args, []string{"-pidns"})
	}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = slices.Concat(os.Environ(), env, []string{"TMPDIR=" + dir, raceOptions})
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error {
		abortMountsBelow(dir)
		return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	}
	runtime.LockOSThread() // Pdeathsig follows the thread
	defer runtime.UnlockOSThread()
	err = cmd.Run()
	if cmd.Process != nil {
		_ = cmd.Cancel()
	}
	_ = os.RemoveAll(dir)
	text, _ := os.ReadFile(output.Name())
	return string(text), err
}

// build puts the binary at path. Unlike `go build`, `go run` keeps what it links
// in the build cache, so a second run of the tests only copies it from there.
func build(path, cgo string, flags ...string) error {
	cmd := exec.Command("go", slices.Concat([]string{"run", "-buildvcs=false", "-exec=install -D"}, flags, []string{"blobfused/cmd/blobfused", path})...)
	if *givenBinary != "" {
		cmd = exec.Command("install", "-D", *givenBinary, path)
	}
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot build blobfused: %w\n%s", err, output)
	}
	return nil
}

// plainBinary is blobfused as it ships, for memory figures and heavy work.
// The first test that asks builds it, so ask before opening files on a mount.
func plainBinary(t testing.TB) string {
	t.Helper()
	root, err := os.Open(os.Getenv(envBin))
	check(t, err)
	defer func() { _ = root.Close() }()
	check(t, unix.Flock(int(root.Fd()), unix.LOCK_EX))
	path := filepath.Join(root.Name(), "plain", "blobfused")
	if _, err := os.Stat(path); err != nil {
		check(t, build(path, "0", "-trimpath"))
	}
	return path
}

// mountsBelow lists the mount points at or below dir, innermost first, without touching them.
func mountsBelow(dir string) []string {
	mounts, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	var points []string
	for _, m := range slices.Backward(mounts) {
		points = append(points, m.Mountpoint)
	}
	return points
}

func isMounted(dir string) bool { return slices.Contains(mountsBelow(dir), dir) }

func abortMountsBelow(dir string) {
	for _, point := range mountsBelow(dir) {
		if unix.Unmount(point, unix.MNT_FORCE|unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) != nil {
			_ = exec.Command("fusermount3", "-uzq", point).Run()
		}
	}
}
