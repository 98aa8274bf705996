//go:build e2e

package e2e

import (
	"fmt"
	"testing"
	"time"

	"blobfused/internal/testbed"
)

func (n *namespace) fill(blobs int) {
	n.t.Helper()
	contents := map[string]string{}
	for i := range blobs {
		contents[fmt.Sprintf("dir%02d/file%04d", i/100, i)] = "text"
	}
	check(n.t, n.store.PutAll(n.t.Context(), contents))
}

func setattrs(t *testing.T) (count uint64) {
	t.Helper()
	for _, m := range status(t).Mounts {
		count += m.Operations["SETATTR"]
	}
	return count
}

func TestNotebookPodStartsAtOnceAndLeavesNothing(t *testing.T) {
	n := newNamespace(t)
	n.fill(3000)
	radar, earth := n.newContainer(), n.newContainer()
	check(t, radar.Put(t.Context(), "scan", []byte("rain\n"), nil))
	n.secret("earthblobfusecreds", "azure/blobfuse", testbed.DevAccount.Key)

	proxy.Reset()
	start := time.Now()
	n.create("testdata/notebook.yaml", "container: scratch", "container: "+n.store.Container, "container: radar", "container: "+radar.Container,
		"container: earth", "container: "+earth.Container, "tmppath: /tmp", "tmppath: "+work)
	n.awaitReady("notebook")
	counts := proxy.Counts()
	t.Logf("Ready after %v and %d requests: %v", time.Since(start).Round(100*time.Millisecond), counts.Total(), counts.Requests)
	if counts.Total() > 12 {
		t.Error("want at most 12 requests")
	}
	if count := setattrs(t); count > 0 {
		t.Errorf("kubelet sent %d SETATTR", count)
	}
	n.wantNoFailedMount()

	mounts := status(t).Mounts
	if len(mounts) != 3 {
		t.Errorf("status has %d mounts, want 3", len(mounts))
	}
	for _, m := range mounts {
		if m.Pod != "notebook" || m.Namespace != n.name || m.ReadOnly != (m.Container != n.store.Container) {
			t.Errorf("status has %+v", m)
		}
	}
	n.wantOutput("notebook", "id -u; stat -c %g /scratch-blob/dir29/file2999; cat /radar/scan; echo saved >/scratch-blob/dir00/new", "1000\n100\nrain\n")
	awaitBlob(t, n.store, "dir00/new", "saved\n")
	n.wantReadOnly("notebook", "/radar")
	n.wantReadOnly("notebook", "/earth")

	within(t, 15*time.Second, "deleting the namespace", func() { n.kubectl("delete", "namespace", n.name) })
	wantNoLeftovers(t)
}

// This is the control of the test above: the count of SETATTR is zero there
// because the driver declines fsGroup, not because the walk would go unseen.
func TestKubeletWalksTheVolumeIfTheDriverDoesNotDecline(t *testing.T) {
	const blobs = 100
	n := newNamespace(t)
	n.fill(blobs)
	writeDriver(t, pluginDir+"/control~blobfuse/blobfuse", edited(t, driver, `"fsGroup":false,`, ""))
	n.secret("control", "control/blobfuse", testbed.DevAccount.Key)

	proxy.Reset()
	n.create("../deploy/examples/inline.yaml", "driver: azure/", "driver: control/", "{name: blobfusecreds}", "{name: control}")
	n.awaitReady("inline")
	count := setattrs(t)
	t.Logf("%d blobs cost %d SETATTR and %d requests", blobs, count, proxy.Counts().Total())
	if count < blobs {
		t.Error("want a SETATTR for each blob")
	}
}
