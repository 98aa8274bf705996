package fs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/internal/testbed"
)

// A call that waits behind a background upload has it cancelled if storage falls silent.
// The commit that was on its way must not be able to land after the call.
func TestUploadThatACallCancelsCannotLandLater(t *testing.T) {
	for name, c := range map[string]struct {
		call    func(*fakeKernel) error
		commits int // the cancelled one, its repeat, and a rename's own
		want    blobs
	}{
		"rename": {func(k *fakeKernel) error { return k.rename("tmp", "f", 0) }, 3, blobs{"f": "last"}},
		"unlink": {func(k *fakeKernel) error { return k.remove("f") }, 2, blobs{"tmp": "last"}},
	} {
		t.Run(name, func(t *testing.T) {
			k := mountWith(t, blobs{"f": "old", "tmp": "last"}, writeBack)
			_, err := k.stat("tmp")
			noError(t, err)
			staging, late := testbed.NewGate(), make(chan func() int, 1)
			k.proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.PutBlock}, Do: staging.Hold})
			k.proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Commit}, Times: 1, Do: func(_ http.ResponseWriter, r *testbed.Request, next http.Handler) {
				body, _ := io.ReadAll(r.Body) // a short one fails the test below
				k.proxy.BlackHole()
				<-r.Context().Done()
				k.proxy.Heal()
				late <- func() int {
					reply, again := httptest.NewRecorder(), r.WithContext(context.Background())
					again.Body = io.NopCloser(bytes.NewReader(body))
					next.ServeHTTP(reply, again)
					return reply.Code
				}
			}})
			k.save("f", replacing, lines(9<<20))
			waitFor(t, "the upload's claim", func() bool { return k.mount.claims.busy("f") })
			done := make(chan error, 1)
			go func() { done <- c.call(k) }()
			waitFor(t, "the call to wait", func() bool { return k.claimCount() > 1 })
			staging.Open()
			noError(t, <-done)
			wantSame(t, "the commits", k.proxy.Counts().Total(testbed.Commit), c.commits)
			wantSame(t, "the answer to the late one", (<-late)(), http.StatusPreconditionFailed)
			noError(t, k.drain())
			k.want(c.want)
		})
	}
}

// EEXIST is for whoever made the file, which with write-back means the mount's next fsync.
func TestLateRefusalOfAnExclusiveFileIsStaleToOtherCalls(t *testing.T) {
	for name, call := range map[string]func(*fakeKernel, *openFile) error{
		"unlink": func(k *fakeKernel, _ *openFile) error { return k.remove("f") },
		"write": func(k *fakeKernel, f *openFile) error {
			waitFor(k.t, "the refusal", func() bool { return len(k.kept()) > 0 })
			if err := f.writeAt("more", 4); !errors.Is(err, syscall.ESTALE) {
				return fmt.Errorf("the write gave %v", err) //nolint:errorlint // it may be nil
			}
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			k := mountWith(t, nil, writeBack)
			gate := testbed.NewGate()
			k.proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Put}, Do: gate.Hold})
			k.save("f", os.O_WRONLY|os.O_CREATE|os.O_EXCL, "ours")
			<-gate.Arrived()
			f := k.open("f", os.O_WRONLY)
			k.put("f", "theirs")
			done := make(chan error, 1)
			go func() { done <- call(k, f) }()
			if name == "unlink" {
				waitFor(t, "the unlink to wait", func() bool { return k.claimCount() > 1 })
			}
			gate.Open()
			noError(t, <-done)
			k.wantKept(blobs{"f": "ours"})
		})
	}
}

func TestEditThatMeetsARefusalGivesItsErrno(t *testing.T) {
	k := mountWith(t, blobs{"f": "old"})
	n := k.open("f", replacing).write("ours").drafted()
	c := &call{Mount: k.mount, header: &fuse.InHeader{}}
	err := c.edit(n, edit{}, func(d *cache.Draft) error {
		c.locked(func() { c.refuseLocked(n, azure.ErrChanged, true) }) // an upload ends just now
		return d.Truncate(t.Context(), 0, true)
	})
	wantError(t, "the truncation", errnoOf(err), syscall.ESTALE)
	k.wantKept(blobs{"f": "ours"})
}

func TestRefusedFileIsStaleIfTheWorkerDiesWhileKeepingIt(t *testing.T) {
	k := mountWith(t, blobs{"f": "old"})
	f := k.open("f", replacing).write("ours")
	f.drafted().Live.file.draft.Keep(azure.ErrChanged) // the table has yet to hear of it
	k.replaceWorker(k)
	wantError(t, "a write", f.writeAt("more", 4), syscall.ESTALE)
	k.wantKept(blobs{"f": "ours"})
	k.wantFile("f", "old")
}

// drafted returns the file's node, which must have a draft.
func (f *openFile) drafted() (found *node) {
	f.k.mount.locked(func() {
		for n := range f.k.mount.drafted {
			if n.ID == f.node {
				found = n
			}
		}
	})
	return found
}

func (k *fakeKernel) claimCount() int {
	k.mount.claims.mu.Lock()
	defer k.mount.claims.mu.Unlock()
	return len(k.mount.claims.queue)
}
