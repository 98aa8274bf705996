//go:build e2e

package e2e

import (
	"encoding/base64"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"blobfused/internal/control"
	"blobfused/internal/testbed"
)

func TestReadOnlyPersistentVolumeAndItsSubPaths(t *testing.T) {
	for name, edits := range map[string]struct{ volume, pod []string }{
		"ByTheVolume": {volume: []string{"-o rw", "-o ro"}},
		"ByThePod":    {pod: []string{"claimName: data", "claimName: data, readOnly: true"}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNamespace(t)
			check(t, n.store.Put(t.Context(), "dir/file", []byte("text\n"), nil))
			n.create("../deploy/examples/volume.yaml", edits.volume...)
			n.create("testdata/reader.yaml", edits.pod...)
			n.awaitReady("reader")

			n.wantOutput("reader", "cat /data/dir/file /part/file /one", "text\ntext\ntext\n")
			n.wantReadOnly("reader", "/data")
			n.wantReadOnly("reader", "/part")
			if mounts := status(t).Mounts; !slices.ContainsFunc(mounts, func(m control.MountStatus) bool { return m.Namespace == n.name && m.ReadOnly }) {
				t.Errorf("the mount itself is not read-only: %+v", mounts)
			}
			n.wantNoFailedMount()
		})
	}
}

func TestRollingUpdateOnOneWritableVolume(t *testing.T) {
	n := newNamespace(t)
	n.create("../deploy/examples/volume.yaml")
	n.create("../deploy/examples/deployment.yaml")
	var pods []string
	for round := range 2 {
		if round > 0 {
			n.kubectl("rollout", "restart", "deployment/greeter")
		}
		n.kubectl("rollout", "status", "deployment/greeter", "--timeout=100s")
		var running []string
		eventually(t, "one pod", func() bool {
			running = strings.Fields(n.kubectl("get", "pods", "-o", "jsonpath={.items[*].metadata.name}"))
			return len(running) == 1
		})
		pods = append(pods, running[0])
		awaitBlob(t, n.store, running[0]+".txt", "hello from "+running[0]+"\n")
	}
	if pods[0] == pods[1] {
		t.Fatal("the pod was not replaced")
	}
	eventually(t, "the new pod to print what the old one wrote", func() bool {
		return strings.Contains(n.kubectl("logs", pods[1]), "hello from "+pods[0]+"\n")
	})
	n.wantNoFailedMount()
}

func TestWrongKeyIsNamedInAnEventAndNoSecretIsLogged(t *testing.T) {
	n := newNamespace(t)
	wrongKey := base64.StdEncoding.EncodeToString([]byte("this is not the key of the account, but it is a secret"))
	n.secret("wrong", "azure/blobfuse", wrongKey)
	n.create("../deploy/examples/inline.yaml")
	n.create("../deploy/examples/inline.yaml", "name: inline", "name: wrong", "{name: blobfusecreds}", "{name: wrong}")
	n.awaitReady("inline")
	awaitBlob(t, n.store, "hello.txt", "hello\n")
	var event string
	eventually(t, "an event", func() bool { event = n.failedMounts(); return event != "" })
	t.Log(event)
	if !strings.Contains(event, "blobfused: ") || !strings.Contains(event, "account key") {
		t.Error("the event does not name the key as the cause")
	}

	texts := map[string]string{"the event": event, "status": must(t, binary, "status", "--json")}
	logs, err := filepath.Glob("/var/log/*.log")
	check(t, err)
	for _, log := range append(logs, status(t).Log) {
		texts[log] = read(t, log)
	}
	if !strings.Contains(texts["/var/log/kubelet.log"], "account key") {
		t.Error("kubelet's log lacks the failure, so the search in it proves nothing")
	}
	for name, text := range texts {
		wantNoKey(t, name, text, wrongKey)
		wantNoKey(t, name, text, testbed.DevAccount.Key)
	}
}

func wantNoKey(t *testing.T, where, text, key string) {
	t.Helper()
	// kubelet passes a Secret's values in base64.
	if strings.Contains(text, key) || strings.Contains(text, base64.StdEncoding.EncodeToString([]byte(key))) {
		t.Errorf("%s holds a key", where)
	}
}

// systemd stops a service by signalling all of its cgroup, and kubelet may be the last to go.
func TestMountCallThatIsStoppedWithKubeletLogsNoSecret(t *testing.T) {
	n := newNamespace(t)
	gate := n.holdMountCall()
	groups, err := filepath.Glob("/sys/fs/cgroup/*/kubelet.service/cgroup.procs")
	check(t, err)
	for pid := range strings.FieldsSeq(read(t, append(groups, "/sys/fs/cgroup/kubelet.service/cgroup.procs")[0])) {
		if pid, _ := strconv.Atoi(pid); pid != kubeletPID(t) {
			_ = syscall.Kill(pid, syscall.SIGTERM) // it may have ended
		}
	}
	eventually(t, "the call to fail", func() bool { return n.failedMounts() != "" })
	if event := n.failedMounts(); !strings.Contains(event, "was killed") {
		t.Errorf("the event is %s", event)
	}
	gate.Open()
	n.awaitReady("inline")
	wantNoKey(t, "kubelet's log", read(t, "/var/log/kubelet.log"), testbed.DevAccount.Key)
}

func TestExclusiveVolumePassesFromPodToPod(t *testing.T) {
	n := newNamespace(t)
	create := func(name, wait string) {
		n.create("../deploy/examples/inline.yaml", "name: inline", "name: "+name, "echo hello >/", "echo "+name+" >>/",
			"--file-cache-timeout-in-seconds=120", "--exclusive --exclusive-wait="+wait)
	}
	create("first", "0")
	awaitBlob(t, n.store, "hello.txt", "first\n")

	create("hasty", "1")
	eventually(t, "an event to name the holder", func() bool { return strings.Contains(n.failedMounts(), "host node, pod "+n.name+"/first") })
	n.kubectl("delete", "pod", "hasty")

	// The call of the pod that is deleted goes on, and must not keep the lease.
	for _, name := range []string{"deleted", "second"} {
		create(name, "100")
		eventually(t, name+" to wait", func() bool {
			return slices.ContainsFunc(status(t).Mounts, func(m control.MountStatus) bool { return m.Pod == name })
		})
	}
	within(t, promptly, "deleting a pod that waits", func() { n.kubectl("delete", "pod", "deleted") })
	within(t, promptly, "the handover", func() {
		n.kubectl("delete", "pod", "first", "--wait=false")
		awaitBlob(t, n.store, "hello.txt", "first\nsecond\n")
	})
}
