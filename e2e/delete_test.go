//go:build e2e

package e2e

import (
	"testing"
	"time"

	"blobfused/internal/testbed"
)

// promptly allows for the 10 s that a mount or an unmount may take, and for kubelet.
const promptly = 20 * time.Second

func TestPodIsDeletedPromptlyWhileStorageIsSilent(t *testing.T) {
	n := newNamespace(t)
	check(t, n.store.Put(t.Context(), "cold/file", nil, nil))
	n.create("testdata/stuck.yaml")
	n.awaitReady("stuck")
	awaitBlob(t, n.store, "started", "yes\n")

	proxy.BlackHole()
	proxy.Reset()
	n.wantOutput("stuck", "touch /tmp/go", "")
	eventually(t, "a close and a listing to block", func() bool {
		counts := proxy.Counts()
		return counts.Total(testbed.Changes...) > 0 && counts.Total(testbed.List) > 0
	})
	within(t, promptly, "deleting the pod", func() { n.kubectl("delete", "pod", "stuck") })
	wantNoLeftovers(t)

	proxy.Heal()
	awaitBlob(t, n.store, "started", "written in the outage\n")
}

func TestPodIsDeletedPromptlyDuringItsMountCall(t *testing.T) {
	for name, answers := range map[string]bool{"StorageAnswersLate": true, "StorageNeverAnswers": false} {
		t.Run(name, func(t *testing.T) {
			n := newNamespace(t)
			gate := testbed.NewGate()
			defer gate.Open()
			proxy.Inject(testbed.Rule{Do: gate.Hold, If: func(r *testbed.Request) bool { return r.Container == n.store.Container }})
			n.create("../deploy/examples/inline.yaml")
			select {
			case <-gate.Arrived():
			case <-time.After(patience):
				t.Fatal("kubelet never called mount")
			}

			within(t, promptly, "deleting the pod", func() {
				n.kubectl("delete", "pod", "inline", "--wait=false")
				if answers {
					// Long enough for kubelet to give the pod up, and short of the mount's deadline.
					time.Sleep(4 * time.Second)
					gate.Open()
				}
				n.kubectl("wait", "--for=delete", "pod/inline", "--timeout=100s")
			})
			// kubelet sends no unmount here, and a supervisor exits only with no mount left.
			eventually(t, "the supervisor to exit", func() bool { return !supervisorRuns() })
			wantNoLeftovers(t)
		})
	}
}
