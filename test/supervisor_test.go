package test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"blobfused/internal/control"
	"blobfused/internal/testbed"
)

// processes lists the live processes that belong to the state directory.
func (s *Supervisor) processes() (pids []int) {
	files, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, file := range files {
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
		if procStatus(pid, "PPid") != "" && readOrEmpty(filepath.Dir(file)+"/comm") == "blobfused\n" &&
			slices.Contains(strings.Split(readOrEmpty(file), "\x00"), "BLOBFUSED_STATE_DIR="+s.Dir) {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return pids
}

func (s *Supervisor) awaitNoProcess() {
	s.t.Helper()
	eventually(s.t, patience, "the supervisor to exit", func() bool { return len(s.processes()) == 0 })
}

func (s *Supervisor) awaitNoMounts() {
	s.t.Helper()
	eventually(s.t, patience, "the mount table to empty", func() bool { return len(s.Status().Mounts) == 0 })
}

// scripted runs c as "$@" of a bash script.
func scripted(c Command, script string) Command {
	wrapped := shell(c.Dir, script, c.Args...)
	wrapped.Env = c.Env
	return wrapped
}

func awaitOutput(t testing.TB, p *Process, text string) {
	t.Helper()
	eventually(t, patience, "the output "+text, func() bool {
		if p.Exited() && !strings.Contains(p.Stdout(), text) {
			t.Fatalf("%q: %v", p.args, p.Wait(patience))
		}
		return strings.Contains(p.Stdout(), text)
	})
}

func awaitHeld(t testing.TB, gate *testbed.Gate) {
	t.Helper()
	select {
	case <-gate.Arrived():
	case <-time.After(patience):
		t.Fatal("the request did not reach the proxy")
	}
}

func wantRefusal(t testing.TB, r Result, words string) {
	t.Helper()
	if r.Code == 0 || !strings.Contains(r.Stderr, words) {
		t.Fatalf("want a failure that says %q, got %v", words, r)
	}
}

func TestRacingCommandsStartOneSupervisor(t *testing.T) {
	b := newBed(t)
	b.Store.Put("f", "text")
	shared := tempDir(t)
	var commands []*Process
	for i := range 12 {
		dir := shared
		if i%2 == 0 {
			dir = tempDir(t)
		}
		commands = append(commands, b.MountCommand(dir, nil).Start(t))
	}
	for _, p := range commands {
		if r := p.Wait(2 * patience); r.Code != 0 {
			t.Fatal(r)
		}
	}
	status := b.Supervisor.Status()
	wantEqual(t, "the processes", b.Supervisor.processes(), slices.Sorted(slices.Values([]int{status.PID, status.WorkerPID})))
	wantEqual(t, "the number of mounts", len(status.Mounts), 7)
	wantEqual(t, "the mounts of the shared directory", mountsBelow(shared), []string{shared})
	for _, m := range status.Mounts {
		wantText(t, m.Path, readOrEmpty(m.Path+"/f"), "text")
	}
	wantRefusal(t, b.Supervisor.Run("serve"), "already running")

	b.Supervisor.Must("unmount", "all")
	wantEqual(t, "the mounts left", len(mountsBelow(os.TempDir())), 0)
	b.Supervisor.awaitNoProcess()
	wantRefusal(t, b.Supervisor.Run("status"), "no supervisor is running")
}

// serviceCgroups makes a cgroup in each hierarchy by which a service manager
// tracks processes, below this process's own.
func serviceCgroups(t *testing.T) (dirs []string) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	check(t, err)
	for _, m := range mounts {
		key := ""
		if m.FSType == "cgroup" {
			if key = "name=systemd"; !strings.Contains(m.VFSOptions, key) {
				continue
			}
		}
		own := regexp.MustCompile(`(?m)^\d+:` + key + `:(.*)$`).FindStringSubmatch(readOrEmpty("/proc/self/cgroup"))
		dir := filepath.Join(m.Mountpoint, own[1], fmt.Sprint("caller-", os.Getpid()))
		check(t, os.Mkdir(dir, 0o755))
		t.Cleanup(func() { _ = os.Remove(dir) })
		dirs = append(dirs, dir)
	}
	if len(dirs) == 0 {
		t.Fatal("this test needs a writable cgroup hierarchy")
	}
	return dirs
}

func TestStartedSupervisorLeavesItsCallerBehind(t *testing.T) {
	needRoot(t)
	cgroups := serviceCgroups(t)
	b := newBed(t)
	c := b.MountCommand(tempDir(t), []string{"CGROUPS=" + strings.Join(cgroups, " "), "CALLERS_OWN=1"})
	c.Dir = tempDir(t)
	// cat ends only when nobody holds the pipe, as descriptor 1, 2 or 7.
	caller := scripted(c, `for g in $CGROUPS; do echo $$ >$g/cgroup.procs; done; "$@" 2>&1 7>&1 | cat`).Start(t)
	if r := caller.Wait(patience); r.Code != 0 {
		t.Fatal(r)
	}

	status := b.Supervisor.Status()
	for _, pid := range []int{status.PID, status.WorkerPID} {
		proc := fmt.Sprint("/proc/", pid)
		session, err := unix.Getsid(pid)
		check(t, err)
		wantEqual(t, "the session", session, status.PID)
		cwd, err := os.Readlink(proc + "/cwd")
		check(t, err)
		wantEqual(t, "the working directory", cwd, "/")
		for _, text := range []string{"AZURE_", "CALLERS_OWN", b.Store.Raw.Account.Key} {
			if strings.Contains(readOrEmpty(proc+"/environ")+readOrEmpty(proc+"/cmdline"), text) {
				t.Errorf("process %d has %.12q in its environment or arguments", pid, text)
			}
		}
	}
	for _, dir := range cgroups {
		wantText(t, "the processes in "+dir, readOrEmpty(dir+"/cgroup.procs"), "")
	}
}

func TestStartedSupervisorAsksSystemdForAScope(t *testing.T) {
	needRoot(t)
	for _, verdict := range []string{`until [ "$1" = -- ]; do shift; done; shift; exec "$@"`, "echo no bus >&2; exit 1"} {
		b, bin := newBed(t), tempDir(t)
		b.Store.Put("f", "text")
		check(t, os.WriteFile(bin+"/systemd-run", []byte("#!/bin/sh\necho \"$@\" >\"$0.args\"\n"+verdict+"\n"), 0o755))
		dir := tempDir(t)
		out := scripted(b.MountCommand(dir, []string{"DIR=" + dir, "PATH=" + bin + ":" + os.Getenv("PATH")}), `
			exec unshare --mount --propagation private bash -euc '
				mount -t tmpfs run /run
				mkdir -p /run/systemd/system
				"$@"
				cat "$DIR/f"
				"$1" unmount "$DIR"
			' bash "$@"`).Must(t)
		wantText(t, "the file", out, "text")
		if args := readOrEmpty(bin + "/systemd-run.args"); !regexp.MustCompile(`^--scope .*--unit=blobfused-\w+ -- /`).MatchString(args) {
			t.Errorf("systemd-run was given %q", args)
		}
	}
}

func TestStartedSupervisorStaysForItsLastUpload(t *testing.T) {
	b := newBed(t)
	b.Supervisor.OnDemand = true
	b.Supervisor.Dir = filepath.Join(b.Supervisor.Dir, strings.Repeat("long ", 40), strings.Repeat("path ", 40))
	m := b.Mount("--write-back")
	gate := testbed.NewGate()
	b.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: gate.Hold})
	m.Write("f", "text")
	r := b.Supervisor.Run("unmount", m.Dir) // it waits for longer than an idle supervisor would
	if r.Code != 0 || !strings.Contains(r.Stderr, "uploads go on") || isMounted(m.Dir) {
		t.Fatal(r)
	}
	wantAtMost(t, "the unmount", r.Took, 10*time.Second)
	wantEqual(t, "the state", m.Status().State, control.StateDraining)
	gate.Open()
	b.Supervisor.awaitNoProcess()
	b.Store.WantBlob("f", "text")
	b.Supervisor.WantLogged("msg=mounted", m.Dir)
}

func TestMountOutlastsASupervisorThatIsExiting(t *testing.T) {
	m := mountEmpty(t, "--write-back")
	gate := testbed.NewGate()
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: gate.Hold})
	m.Write("f", "text")
	m.Supervisor.Process.Signal(syscall.SIGTERM)
	m.Supervisor.WantLogged("unmounted")
	m.Supervisor.OnDemand = true
	again := m.MountCommand(m.Dir, nil).Start(t)
	time.Sleep(time.Second) // for the command to find it stopping; the result is the same if it does not
	gate.Open()
	if r := again.Wait(patience); r.Code != 0 {
		t.Fatal(r)
	}
	m.WantFile("f", "text")
	wantEqual(t, "the first supervisor's exit status", m.Supervisor.Process.Wait(patience).Code, 0)
}

func TestSupervisorThatCannotStartSaysWhy(t *testing.T) {
	b := newBed(t)
	b.Supervisor.Configure("log-file: /nonexistent/log\n")
	wantRefusal(t, b.MountCommand(tempDir(t), nil).Run(t), "cannot start a supervisor: cannot open the log")
}

func TestSIGTERMUploadsOpenAndMappedFilesAndLeavesNothing(t *testing.T) {
	m := mountEmpty(t)
	m.Mkdir("dir")
	inner := m.OtherContainer().MountAt(m.Path("dir"), nil)
	m.Create("open").Write("written")
	const mapper = `import mmap, os, time
fd = os.open("mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, 8 << 20)
pages = mmap.mmap(fd, 8 << 20)
pages[:] = b"m" * (8 << 20)
print("ready", flush=True)
time.sleep(300)`
	for _, dir := range []string{m.Dir, inner.Dir} {
		awaitOutput(t, Command{Args: []string{"python3", "-I", "-c", mapper}, Dir: dir}.Start(t), "ready")
	}

	if r := m.Supervisor.Stop(); r.Code != 0 {
		t.Fatal(r)
	}
	m.Store.WantBlobs(map[string]string{"open": "written", "mapped": strings.Repeat("m", 8*mib)})
	inner.Store.WantBlobs(map[string]string{"mapped": strings.Repeat("m", 8*mib)})
	wantEqual(t, "the mounts left", len(mountsBelow(m.Dir)), 0)
	wantEqual(t, "the processes left", len(m.Supervisor.processes()), 0)
}

func TestSIGTERMInAnOutageFailsAndKeepsTheJournal(t *testing.T) {
	m := mountEmpty(t)
	m.Create("open").Write("written")
	m.Proxy.BlackHole()
	start := time.Now()
	wantRefusal(t, m.Supervisor.Stop(), "stay in the journal")
	wantAtMost(t, "the exit", time.Since(start), 27*time.Second)
	if isMounted(m.Dir) {
		t.Error("the mount is left")
	}
	m.Proxy.Heal()
	m.Mount()
	m.Store.AwaitBlob(patience, "open", "written")
}

func TestPathThatIsTakenIsRefused(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "text"})
	wantRefusal(t, m.OtherContainer().MountCommand(m.Dir, nil).Run(t), "already mounted there")
	wantRefusal(t, m.MountCommand(m.Dir, nil, "-o", "ro").Run(t), "read-only")
	wantRefusal(t, m.MountCommand(m.Dir, nil, "--subdirectory=sub").Run(t), "already mounted there")
	other := m.Elsewhere()
	other.Supervisor.Start()
	wantRefusal(t, other.MountCommand(m.Dir, nil).Run(t), "already mounted there")
	wantRefusal(t, other.Supervisor.Run("unmount", m.Dir), "another supervisor's")
	wantRefusal(t, m.MountCommand(m.Path("f"), nil).Run(t), "not a directory")
	wantEqual(t, "the mounts", mountsBelow(m.Dir), []string{m.Dir})
	m.WantFile("f", "text")
}

func TestInterruptedMountLeavesNothing(t *testing.T) {
	b := newBed(t)
	b.Supervisor.Start()
	for name, interrupt := range map[string]func(dir string, caller *Process){
		"the caller is killed":     func(_ string, caller *Process) { caller.Signal(syscall.SIGKILL); caller.Wait(patience) },
		"the directory is removed": func(dir string, _ *Process) { check(t, os.Remove(dir)) },
		"it is unmounted":          func(dir string, _ *Process) { b.Supervisor.Must("unmount", dir) },
	} {
		dir, gate := tempDir(t), testbed.NewGate()
		b.Proxy.Inject(testbed.Rule{Times: 1, Do: gate.Hold})
		caller := b.MountCommand(dir, nil).Start(t)
		awaitHeld(t, gate)
		interrupt(dir, caller)
		gate.Open()
		r := caller.Wait(patience)
		b.Supervisor.awaitNoMounts()
		if r.Code == 0 || isMounted(dir) {
			t.Errorf("%s: mounted: %v; %v", name, isMounted(dir), r)
		}
	}
}

func TestPlainUmountEndsTheMount(t *testing.T) {
	needRoot(t)
	m := mountEmpty(t)
	f := m.Create("f")
	Command{Args: []string{"umount", "--lazy", m.Dir}}.Must(t)
	wantEqual(t, "the state", m.Status().State, control.StateDetached)
	f.Write("text")
	f.Close()
	m.Supervisor.awaitNoMounts()
	m.Store.WantBlob("f", "text")
	m.Unmount()
}

func TestUnmountCutsOffAndNamesOtherNamespaces(t *testing.T) {
	needRoot(t)
	m := mountEmpty(t)
	holder := shell("", `exec unshare --mount --propagation private sh -c 'echo ready; exec sleep 300'`).Start(t)
	awaitOutput(t, holder, "ready")
	eventually(t, patience, "sleep", func() bool { return readOrEmpty(fmt.Sprint("/proc/", holder.PID, "/comm")) == "sleep\n" })
	leaked := fmt.Sprint("/proc/", holder.PID, "/root", m.Dir, "/f")
	check(t, os.WriteFile(leaked, []byte("before"), 0o644))
	m.Unmount()
	wantErr(t, "a write through the leaked mount", os.WriteFile(leaked, []byte("after"), 0o644), syscall.ENOTCONN)
	m.Supervisor.WantLogged("cut off", fmt.Sprint(holder.PID, " (sleep)"))
	m.Store.WantBlob("f", "before")
}

const nobody = 65534

func TestOrdinaryUserMountsThroughFusermount(t *testing.T) {
	needRoot(t)
	// With fusectl an unmount aborts the connection; without, closing the device ends it.
	for _, connections := range []string{"fusectl", "tmpfs"} {
		t.Run(connections, func(t *testing.T) { testOrdinaryUser(t, connections) })
	}
}

func testOrdinaryUser(t *testing.T, connections string) {
	b := newBed(t)
	b.Store.Put("old", "from storage")
	b.Supervisor.User = &syscall.Credential{Uid: nobody, Gid: nobody}
	b.Supervisor.MayRestart = true
	dir := tempDir(t)
	check(t, os.Chown(dir, nobody, nobody))
	check(t, os.Chown(b.Supervisor.Dir, nobody, nobody))
	const asUser = `
		blobfused=$1
		"$@"
		grep " $DIR " /proc/self/mounts
		cat "$DIR/old"; echo
		exec 3>"$DIR/new"
		echo -n "one " >&3
		kill -KILL "$("$blobfused" status | sed -n 's/^Supervisor.* worker \([0-9]*\),.*/\1/p' | grep -vx 0)"
		"$blobfused" upgrade
		echo -n two >&3
		cd "$DIR"
		"$blobfused" unmount "$DIR"
		! grep " $DIR " /proc/self/mounts || exit 1
		! stat -f . || exit 1`
	// The namespace has a /dev/fuse of its own, which anyone may open.
	c := scripted(b.MountCommand(dir, []string{"DIR=" + dir, "DEVICES=" + tempDir(t), "AS_USER=" + asUser, "TYPE=" + connections}), `
		exec unshare --mount --propagation private bash -euc '
			mount -t tmpfs devices "$DEVICES"
			mknod -m 666 "$DEVICES/fuse" c 10 229
			mount --bind "$DEVICES/fuse" /dev/fuse
			umount --quiet /sys/fs/fuse/connections || true
			mount -t "$TYPE" none /sys/fs/fuse/connections
			exec setpriv --reuid=65534 --regid=65534 --clear-groups bash -euo pipefail -c "$AS_USER" bash "$@"
		' bash "$@"`)
	out := c.Must(t)
	for _, want := range []string{"fuse.blobfused rw,nosuid,nodev", "user_id=65534", "from storage\n"} {
		if !strings.Contains(out, want) {
			t.Errorf("the output lacks %q:\n%s", want, out)
		}
	}
	b.Store.AwaitBlob(patience, "new", "one two")
	b.Supervisor.awaitNoProcess()
}

func TestSocketServesOnlyItsOwner(t *testing.T) {
	needRoot(t)
	s := newSupervisor(t)
	s.Start()
	stranger := s.Command("status")
	stranger.User = &syscall.Credential{Uid: nobody, Gid: nobody}
	wantRefusal(t, stranger.Run(t), "permission denied")

	socket := filepath.Join(s.Dir, control.SocketName)
	check(t, os.Chmod(s.Dir, 0o755))
	check(t, os.Chmod(socket, 0o666))
	wantRefusal(t, stranger.Run(t), "serves only its owner")
	// The keeper refuses too, whatever the client.
	stranger.Args = []string{"perl", "-MIO::Socket::UNIX", "-e", `print IO::Socket::UNIX->new(shift)->getlines`, socket}
	if out := stranger.Must(t); !strings.Contains(out, "serves only its owner") {
		t.Errorf("the keeper said %q", out)
	}
}

func TestStatusAndMetricsDescribeTheMounts(t *testing.T) {
	b := newBed(t)
	b.Supervisor.Configure("metrics-address: 127.0.0.1:0\n")
	b.Store.Put("f", "text")
	dir := filepath.Join(tempDir(t), "two\nlines \"quoted\"")
	check(t, os.Mkdir(dir, 0o755))
	m := b.MountAt(dir, nil)
	m.WantFile("f", "text")
	m.Write("g", "text")
	m.Create("open").Write("12345")

	text := b.Supervisor.Must("status")
	for _, want := range []string{strconv.Quote(dir), b.Store.Raw.Container, "mounted", "HIT RATE", "1 put", "1 open"} {
		if !strings.Contains(text, want) {
			t.Errorf("status lacks %q:\n%s", want, text)
		}
	}

	// Other tests ask the socket, so this shows that the command prints the same.
	var printed control.Status
	check(t, json.Unmarshal([]byte(b.Supervisor.Must("status", "--json")), &printed))
	asked := b.Supervisor.Status()
	wantEqual(t, "the printed worker", printed.WorkerPID, asked.WorkerPID)
	wantEqual(t, "the printed path", printed.Mounts[0].Path, dir)
	wantEqual(t, "the printed requests", printed.Mounts[0].Requests, asked.Mounts[0].Requests)
	wantEqual(t, "the printed journal", len(printed.Journal), len(asked.Journal))

	reply, err := http.Get("http://" + asked.MetricsAddress + "/metrics")
	check(t, err)
	defer reply.Body.Close()
	metrics, err := io.ReadAll(reply.Body)
	check(t, err)
	counts := b.Proxy.Counts()
	for _, want := range []string{
		fmt.Sprintf(`storage_requests_total\{kind="get"\} %d`, counts.Total(testbed.Get)),
		fmt.Sprintf(`storage_requests_total\{kind="list"\} %d`, counts.Total(testbed.List)),
		`storage_requests_total\{kind="put"\} 1`,
		`fuse_operations_total\{.*operation="CREATE".*\} 2`,
		`mount_info\{.*path=` + regexp.QuoteMeta(strconv.Quote(dir)) + `.*state="mounted"\} 1`,
		`journal_bytes\{state="open"\} 5`,
		`cache_used_bytes\{.*\} [1-9].*`,
		`worker_up 1`,
	} {
		if !regexp.MustCompile(`(?m)^blobfused_` + want + `$`).Match(metrics) {
			t.Errorf("no metric matches %s in:\n%s", want, metrics)
		}
	}
}

func TestHundredIdleMountsCostLittle(t *testing.T) {
	first := newPlainBed(t)
	const containers, each = 20, 5
	for range containers {
		b := first.OtherContainer()
		for i := range each {
			b.Mount().Write(fmt.Sprint(i), "text")
		}
	}
	status := first.Supervisor.Status()
	pids := []int{status.PID, status.WorkerPID}
	var kB int
	eventually(t, patience, "the supervisor to fit in 100 MiB", func() bool {
		kB = 0
		for _, pid := range pids {
			var pss int
			_, rest, _ := strings.Cut(readOrEmpty(fmt.Sprint("/proc/", pid, "/smaps_rollup")), "\nPss:")
			_, err := fmt.Sscan(rest, &pss)
			check(t, err)
			kB += pss
		}
		return kB*kib <= 100*mib
	})
	for _, pid := range pids {
		threads, err := strconv.Atoi(procStatus(pid, "Threads"))
		check(t, err)
		t.Logf("%d threads; %d MiB of PSS in both", threads, kB/kib)
		wantAtMost(t, "the threads", threads, 20+2*runtime.NumCPU())
	}
}

func TestMountLeavesASlowSupervisorsMountAlone(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "text"})
	status := m.Supervisor.Status()
	for _, pid := range []int{status.PID, status.WorkerPID} {
		check(t, syscall.Kill(pid, syscall.SIGSTOP))
	}
	other := m.Elsewhere()
	r := other.MountCommand(m.Dir, other.Env()).Run(t)
	for _, pid := range []int{status.WorkerPID, status.PID} {
		check(t, syscall.Kill(pid, syscall.SIGCONT))
	}
	if r.Code == 0 {
		t.Errorf("the second mount succeeded: %v", r)
	}
	m.WantFile("f", "text")
}

func TestMountingAgainCannotQuietlyLeaveWriteBackOn(t *testing.T) {
	m := mountEmpty(t, "--write-back")
	if r := m.MountCommand(m.Dir, m.Env()).Run(t); r.Code == 0 || !strings.Contains(r.Stderr, "--write-back") {
		t.Errorf("mounting again: %v", r)
	}
}
