package test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// flexDriver is the installed driver, called as kubelet calls it.
type flexDriver struct {
	t    *testing.T
	path string
	said strings.Builder // every reply
}

type flexReply struct {
	Status, Message string
	Capabilities    map[string]bool
}

func installFlexDriver(t *testing.T, s *Supervisor) *flexDriver {
	plugins := tempDir(t)
	s.Must("install", "flexvolume", "--plugin-dir", plugins)
	return &flexDriver{t: t, path: filepath.Join(plugins, "azure~blobfuse", "blobfuse")}
}

// start has no BLOBFUSED_STATE_DIR, like kubelet, and one pipe for both streams,
// which it waits for every holder to close.
func (d *flexDriver) start(args ...string) *Process {
	return shell("", `"$@" 2>&1 | cat`, append([]string{d.path}, args...)...).Start(d.t)
}

func (d *flexDriver) reply(p *Process) (reply flexReply) {
	d.t.Helper()
	r := p.Wait(hangAfter)
	d.said.WriteString(r.Stdout)
	if err := json.Unmarshal([]byte(r.Stdout), &reply); err != nil || r.Code != 0 {
		d.t.Fatalf("want one JSON object and status 0, got %v", r)
	}
	return reply
}

func (d *flexDriver) call(args ...string) flexReply {
	d.t.Helper()
	return d.reply(d.start(args...))
}

func (d *flexDriver) wantSuccess(p *Process) {
	d.t.Helper()
	if reply := d.reply(p); reply.Status != "Success" {
		d.t.Fatalf("got %+v", reply)
	}
}

func flexSecret(value string) string { return base64.StdEncoding.EncodeToString([]byte(value)) }

func flexVolume(b *Bed, changes map[string]string) string {
	fields := map[string]string{
		"container":                         b.Store.Raw.Container,
		"mountoptions":                      "--file-cache-timeout-in-seconds=600",
		"kubernetes.io/readwrite":           "rw",
		"kubernetes.io/mounterArgs.FsGroup": "100",
		"kubernetes.io/pod.name":            "notebook",
		"kubernetes.io/pod.namespace":       "default",
		"kubernetes.io/fsType":              "",
		"kubernetes.io/secret/accountname":  flexSecret(b.Store.Raw.Account.Name),
		"kubernetes.io/secret/accountkey":   flexSecret(b.Store.Raw.Account.Key),
		"kubernetes.io/secret/blobendpoint": flexSecret(b.Endpoint()),
	}
	maps.Copy(fields, changes)
	text, err := json.Marshal(fields)
	check(b.t, err)
	return string(text)
}

func TestTenPodsMountThirtyVolumesAtOnce(t *testing.T) {
	needRoot(t)
	scratch := newBed(t)
	beds := []*Bed{scratch, scratch.OtherContainer(), scratch.OtherContainer()}
	blobs := map[string]string{}
	for i := range 200 {
		blobs[fmt.Sprintf("d%d/f%d", i%20, i)] = "text"
	}
	for _, b := range beds {
		b.Store.PutAll(blobs)
	}
	s, tmppath := scratch.Supervisor, tempDir(t)
	s.Configure(fmt.Sprintf("volumes: {tmppath-roots: [%q]}", tmppath))
	d := installFlexDriver(t, s)
	wantEqual(t, "the capabilities", d.call("init").Capabilities, map[string]bool{
		"attach": false, "fsGroup": false, "selinuxRelabel": false, "requiresFSResize": false, "supportsMetrics": false,
	})

	var dirs []string
	var calls []*Process
	for i := range 30 {
		dirs = append(dirs, tempDir(t))
		calls = append(calls, d.start("mount", dirs[i], flexVolume(beds[i%3], map[string]string{
			"tmppath": tmppath + "/shared", "kubernetes.io/pod.name": fmt.Sprint("notebook-", i/3),
			"kubernetes.io/readwrite": []string{"rw", "ro", "ro"}[i%3],
		})))
	}
	for _, p := range calls {
		d.wantSuccess(p)
	}
	for _, b := range beds {
		t.Logf("requests for ten mounts: %v", b.Proxy.Counts().Requests)
		wantAtMost(t, "the requests of ten mounts", b.Proxy.Counts().Total(), 30)
	}
	status := s.Status()
	wantEqual(t, "the mounts and caches", []int{len(status.Mounts), len(status.Caches)}, []int{30, 3})
	for _, cache := range status.Caches {
		if !strings.HasPrefix(cache.Path, tmppath+"/shared/") {
			t.Errorf("a cache is at %s", cache.Path)
		}
	}

	for i, dir := range dirs {
		user := shell("", `stat -c %g "$1/d0/f0"; cat "$1/d0/f0"; echo "$2" > "$1/d0/$2"`, dir, fmt.Sprint("pod", i/3))
		user.User = &syscall.Credential{Uid: 1000}
		r := user.Run(t)
		if writable := i%3 == 0; r.Stdout != "100\ntext" || (r.Code == 0) != writable || !writable && !strings.Contains(r.Stderr, "Read-only") {
			t.Errorf("volume %d as uid 1000: %v", i, r)
		}
	}
	for pod := range 10 {
		scratch.Store.WantBlob(fmt.Sprint("d0/pod", pod), fmt.Sprint("pod", pod, "\n"))
	}
	wantEqual(t, "the blobs of a read-only volume", len(beds[1].Store.Names()), len(blobs))

	for range 2 {
		for i, dir := range dirs {
			calls[i] = d.start("unmount", dir)
		}
		for _, p := range calls {
			d.wantSuccess(p)
		}
	}
	for _, dir := range dirs {
		check(t, os.Remove(dir)) // as kubelet does; it fails on a mount or a leftover file
	}
	d.wantSuccess(d.start("unmount", dirs[0]))
}

func TestMalformedAdapterCallGetsOneFailure(t *testing.T) {
	b := newBed(t)
	d, dir, good := installFlexDriver(t, b.Supervisor), tempDir(t), flexVolume(b, nil)
	for _, args := range [][]string{
		{}, {"mount"}, {"mount", dir}, {"mount", good}, {"mount", good, dir}, {"mount", dir, good, "more"}, {"unmount"}, {"unmount", ""},
		{"mount", dir, ""}, {"mount", dir, "null"}, {"mount", dir, "[]"}, {"mount", dir, "{}"}, {"mount", dir, `{"container": 1}`},
		{"mount", dir, good[:len(good)-1]}, {"mount", dir, good + good}, {"mount", dir, "\xff"}, {"mount", dir, strings.Repeat("[", 100000)},
		{"mount", "/", good}, {"mount", "/dev/null/x", good},
		{"mount", dir, flexVolume(b, map[string]string{"mountoptions": "-o suid"})},
		{"mount", dir, flexVolume(b, map[string]string{"mountoptions": "--help"})},
	} {
		if reply := d.call(args...); reply.Status != "Failure" || reply.Message == "" {
			t.Errorf("%.60q: got %+v", args, reply)
		}
	}
	wantEqual(t, "an unknown call's status", d.call("getvolumename", good).Status, "Not supported")
	wantEqual(t, "the requests", b.Proxy.Counts().Total(), 0)
	wantNoSecret(t, "the replies", d.said.String(), b.Store.Raw.Account.Key)
	check(t, os.Remove(dir))
}

// wantNoSecret looks for the start of each secret, plain and as kubelet encodes it.
func wantNoSecret(t *testing.T, where, text string, secrets ...string) {
	t.Helper()
	for _, secret := range secrets {
		if strings.Contains(text, secret[:16]) || strings.Contains(text, flexSecret(secret)[:16]) {
			t.Errorf("%s holds the secret %.6s...", where, secret)
		}
	}
}

func TestVolumesLeaveNoSecretAnywhere(t *testing.T) {
	needRoot(t)
	b := newBed(t)
	s := b.Supervisor
	s.Configure("log-level: debug")
	d := installFlexDriver(t, s)
	sas, wrongKey := b.Store.SAS("racwdl"), flexSecret("a key that the account never had")
	_, signature, _ := strings.Cut(sas, "sig=")
	const key, token = "kubernetes.io/secret/accountkey", "kubernetes.io/secret/accountsastoken"

	for _, changes := range []map[string]string{
		{key: flexSecret(wrongKey)},
		{key: "", token: flexSecret(sas), "container": "another"},
		{key: flexSecret(sas)},
		{"kubernetes.io/secret/blobendpoint": flexSecret(b.Endpoint() + "?" + sas)},
	} {
		dir := filepath.Join(tempDir(t), "volume")
		if reply := d.call("mount", dir, flexVolume(b, changes)); reply.Status != "Failure" {
			t.Errorf("got %+v", reply)
		}
		_, err := os.Lstat(dir)
		wantErr(t, "the folder of a failed mount", err, syscall.ENOENT)
	}
	for i, changes := range []map[string]string{nil, {key: "", token: flexSecret("?" + sas)}} {
		m := &Mount{Bed: b, Dir: tempDir(t)}
		d.wantSuccess(d.start("mount", m.Dir, flexVolume(b, changes)))
		m.Write(fmt.Sprint(i), "text")
		m.Rename(fmt.Sprint(i), "renamed")
		b.Store.WantBlobs(map[string]string{"renamed": "text"})
	}

	status := s.Status()
	places := map[string]string{"the replies": d.said.String(), "status": s.Must("status") + s.Must("status", "--json"), "the log": s.Log()}
	for _, pid := range []int{status.PID, status.WorkerPID} {
		for _, file := range []string{"cmdline", "environ"} {
			places[fmt.Sprint(pid, "'s ", file)] = readOrEmpty(fmt.Sprintf("/proc/%d/%s", pid, file))
		}
	}
	check(t, filepath.WalkDir(s.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			places[path] = readOrEmpty(path)
		}
		return nil // the cache may be removing a file
	}))
	if places["the log"] == "" {
		t.Error("there is no log to search")
	}
	for where, text := range places {
		wantNoSecret(t, where, text, b.Store.Raw.Account.Key, wrongKey, signature)
	}
}

func TestDriverWorksAcrossABinaryUpdate(t *testing.T) {
	needRoot(t)
	b := newBed(t)
	s := b.Supervisor
	s.Binary = filepath.Join(tempDir(t), "blobfused")
	replace := shell("", `cp "$1" "$2.new"; mv "$2.new" "$2"`, binary, s.Binary)
	replace.Must(t)
	d := installFlexDriver(t, s)
	before, after := &Mount{Bed: b, Dir: tempDir(t)}, &Mount{Bed: b, Dir: tempDir(t)}
	d.wantSuccess(d.start("mount", before.Dir, flexVolume(b, nil)))
	f := before.Create("file")
	f.Write("before ")

	replace.Must(t)
	s.Must("upgrade")
	d.wantSuccess(d.start("mount", after.Dir, flexVolume(b, nil)))
	f.Write("after")
	f.Close()
	b.Store.WantBlob("file", "before after")

	s.Configure("volumes: [")
	wantEqual(t, "a mount under a broken file", d.call("mount", tempDir(t), flexVolume(b, nil)).Status, "Failure")
	wantEqual(t, "an install under it", s.Run("install", "flexvolume", "--plugin-dir", tempDir(t)).Code, 1)
	for _, m := range []*Mount{before, after} {
		d.wantSuccess(d.start("unmount", m.Dir))
		check(t, os.Remove(m.Dir))
	}
	s.Configure("")
}

func TestDriverUnmountsTheOldDriversVolumesAndNothingElse(t *testing.T) {
	needRoot(t)
	d := installFlexDriver(t, newSupervisor(t))
	volume, other := filepath.Join(tempDir(t), "azure~blobfuse", "data"), tempDir(t)
	for _, dir := range []string{volume, other} {
		check(t, os.MkdirAll(dir, 0o750))
		check(t, syscall.Mount("blobfuse", dir, "tmpfs", 0, ""))
		busy, err := os.Open(dir)
		check(t, err)
		defer busy.Close()
		d.call("unmount", dir)
	}
	wantEqual(t, "what is still mounted", []bool{isMounted(volume), isMounted(other)}, []bool{false, true})
}

func TestNextSupervisorLeavesAPodsDeadVolumeUntilItsUnmount(t *testing.T) {
	needRoot(t)
	b := newBed(t)
	b.Supervisor.Start()
	d, dir := installFlexDriver(t, b.Supervisor), tempDir(t)
	d.wantSuccess(d.start("mount", dir, flexVolume(b, nil)))
	b.Supervisor.Kill()
	b.Supervisor.Start()
	wantErr(t, "a write by a restarted container", os.WriteFile(dir+"/f", nil, 0o644), syscall.ENOTCONN)
	d.wantSuccess(d.start("unmount", dir))
	check(t, os.Remove(dir))
}
