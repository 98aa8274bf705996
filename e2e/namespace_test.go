//go:build e2e

package e2e

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"
	"time"

	"blobfused/internal/testbed"
)

// namespace is one test's part of the cluster, with the Secret blobfusecreds and
// a container for the examples to use.
type namespace struct {
	name  string
	store *testbed.Store

	t *testing.T
}

// newNamespace installs the first version if the node has none.
func newNamespace(t *testing.T) *namespace {
	t.Helper()
	if _, err := os.Stat(driver); err != nil {
		install(t, firstVersion)
	}
	n := &namespace{name: "e2e-" + strings.ToLower(rand.Text()[:8]), t: t}
	n.store = n.newContainer()
	must(t, "kubectl", "create", "namespace", n.name)
	t.Cleanup(func() {
		proxy.Heal()
		if t.Failed() {
			t.Log(n.kubectl("get", "pods,events"))
		}
		// Only the pods matter to the next test, and a namespace takes seconds longer.
		n.kubectl("delete", "deployments,pods", "--all")
		n.kubectl("delete", "namespace", n.name, "--ignore-not-found", "--wait=false")
		eventually(t, "the node to be left clean", func() bool { return len(leftovers(t)) == 0 })
	})
	n.secret("blobfusecreds", "azure/blobfuse", testbed.DevAccount.Key)
	n.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=100s")
	return n
}

func (n *namespace) newContainer() *testbed.Store {
	n.t.Helper()
	store, err := azurite.NewStore(n.t.Context())
	check(n.t, err)
	return store
}

func (n *namespace) secret(name, driver, key string) {
	n.t.Helper()
	n.kubectl("create", "secret", "generic", name, "--type="+driver, "--from-literal=accountname="+testbed.DevAccount.Name,
		"--from-literal=accountkey="+key, "--from-literal=blobendpoint="+proxy.Endpoint())
}

func (n *namespace) kubectl(args ...string) string {
	n.t.Helper()
	return must(n.t, "kubectl", append([]string{"-n", n.name}, args...)...)
}

// create applies a manifest, aimed at the test's container, with more edits.
func (n *namespace) create(path string, edits ...string) {
	n.t.Helper()
	text := strings.ReplaceAll(edited(n.t, path, edits...), "mycontainer", n.store.Container)
	_, err := try(text, "kubectl", "-n", n.name, "apply", "-f", "-")
	check(n.t, err)
}

// holdMountCall creates the pod inline, and returns while its mount waits for storage.
func (n *namespace) holdMountCall() *testbed.Gate {
	n.t.Helper()
	gate := testbed.NewGate()
	n.t.Cleanup(gate.Open)
	proxy.Inject(testbed.Rule{Do: gate.Hold, If: func(r *testbed.Request) bool { return r.Container == n.store.Container }})
	n.create("../deploy/examples/inline.yaml")
	select {
	case <-gate.Arrived():
	case <-time.After(patience):
		n.t.Fatal("kubelet never called mount")
	}
	return gate
}

func (n *namespace) awaitReady(pod string) {
	n.t.Helper()
	n.kubectl("wait", "--for=condition=Ready", "pod/"+pod, "--timeout=100s")
}

func (n *namespace) sh(pod, script string) (string, error) {
	return try("", "kubectl", "-n", n.name, "exec", pod, "--", "sh", "-ec", script)
}

func (n *namespace) wantOutput(pod, script, want string) {
	n.t.Helper()
	if got, err := n.sh(pod, script); err != nil || got != want {
		n.t.Errorf("%s printed %q, want %q: %v", script, got, want, err)
	}
}

func (n *namespace) wantReadOnly(pod, dir string) {
	n.t.Helper()
	if _, err := n.sh(pod, "echo no >"+dir+"/refused"); err == nil || !strings.Contains(err.Error(), "Read-only file system") {
		n.t.Errorf("a write to %s gave %v, want EROFS", dir, err)
	}
}

// failedMounts returns the messages of kubelet's events.
func (n *namespace) failedMounts() string {
	n.t.Helper()
	return n.kubectl("get", "events", "--field-selector=reason=FailedMount", "-o", "jsonpath={.items[*].message}")
}

func (n *namespace) wantNoFailedMount() {
	n.t.Helper()
	if messages := n.failedMounts(); messages != "" {
		n.t.Errorf("a mount failed: %s", messages)
	}
}

func awaitBlob(t *testing.T, store *testbed.Store, name, want string) {
	t.Helper()
	eventually(t, "blob "+name+" to hold "+want, func() bool {
		data, err := store.Get(t.Context(), name)
		return err == nil && string(data) == want
	})
}
