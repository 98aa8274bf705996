package fs

import (
	"fmt"
	"net/http"
	"os"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/fs/internal/inode"
	"blobfused/internal/testbed"
)

// killAt has the worker die at the nth change that it sends, counted from 0.
// landed says whether that one reaches storage.
func (k *fakeKernel) killAt(n int, landed bool) *testbed.Fault {
	cutOff := make(chan struct{})
	k.cutOff = cutOff
	die := func(w http.ResponseWriter, r *testbed.Request, next http.Handler) {
		k.proxy.BlackHole()
		close(cutOff)
		testbed.Stall(w, r, next)
	}
	if landed {
		die = testbed.AfterLanding(func(*testbed.Request) {}, die)
	}
	return k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Skip: n, Times: 1, Do: die})
}

func TestCallsOutliveTheWorker(t *testing.T) {
	log := lines(100 << 10)
	for _, c := range []struct {
		name          string
		changes       int // how many it sends
		before, after blobs
		work          func(*fakeKernel) error
	}{
		{"create", 1, nil, blobs{"f": "new"}, func(k *fakeKernel) error { return k.open("f", exclusive).write("new").close() }},
		{"replace", 1, blobs{"f": "old"}, blobs{"f": "new"}, func(k *fakeKernel) error { return k.open("f", replacing).write("new").close() }},
		{"append", 1, blobs{"f": log}, blobs{"f": log + "new"}, func(k *fakeKernel) error { return k.open("f", appending).write("new").close() }},
		{"patch", 1, blobs{"f": "old"}, blobs{"f": "oldnew"}, func(k *fakeKernel) error { return k.open("f", os.O_RDWR).write("new").sync() }},
		{"truncate", 1, blobs{"f": "old"}, blobs{"f": "o"}, func(k *fakeKernel) error { return k.truncate("f", 1) }},
		{"chmod", 1, blobs{"f": "old"}, blobs{"f": "old"}, func(k *fakeKernel) error { return k.chmod("f", 0o600) }},
		{"mkdir", 1, nil, blobs{"d": ""}, func(k *fakeKernel) error { return k.mkdir("d") }},
		{"unlink", 1, blobs{"f": "old"}, blobs{}, func(k *fakeKernel) error { return k.remove("f") }},
		{"rename", 2, blobs{"f": "f", "g": "g"}, blobs{"g": "f"}, func(k *fakeKernel) error { return k.rename("f", "g", 0) }},
		{"rename a directory", 2, blobs{"d/f": "f"}, blobs{"e/f": "f"}, func(k *fakeKernel) error { return k.rename("d", "e", 0) }},
	} {
		for step := range 2 * c.changes {
			n, landed := step/2, step%2 == 1
			t.Run(fmt.Sprintf("%s/request %d/landed %v", c.name, n, landed), func(t *testing.T) {
				k := mountWith(t, c.before)
				kill := k.killAt(n, landed)
				noError(t, c.work(k))
				wantSame(t, "the kills", kill.Hits(), 1)
				k.want(c.after)
				k.wantKept(blobs{})
				for name, text := range c.after {
					if text != "" {
						k.wantFile(name, text)
					}
				}
			})
		}
	}
}

func TestOpenFilesOutliveTheWorker(t *testing.T) {
	k := mountWith(t, blobs{"read": "read", "unlinked": "unlinked"})
	read, unlinked, written := k.open("read", os.O_RDONLY), k.open("unlinked", os.O_RDONLY), k.open("written", replacing).write("first")
	noError(t, k.remove("unlinked"))
	k.replaceWorker(k)
	read.wantText("read")
	unlinked.wantText("unlinked")
	k.want(blobs{"read": "read"})
	noError(t, written.write(" second").close())
	k.want(blobs{"read": "read", "written": "first second"})
}

func TestReplayedUnlinkStillHasTheOpenFilesBytes(t *testing.T) {
	text := lines(2 << 20)
	k := mountWith(t, blobs{"f": text})
	f := k.open("f", os.O_RDONLY)
	k.killAt(0, true)
	noError(t, k.remove("f"))
	f.wantText(text)
	k.want(blobs{})
}

func TestNextSupervisorStoresClosedFilesAndKeepsOpenOnes(t *testing.T) {
	k := mountWith(t, nil, writeBack)
	k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Stall})
	k.save("closed", replacing, "closed")
	k.open("open", replacing).write("half")
	next := k.restart(k)
	noError(t, next.drain())
	next.want(blobs{"closed": "closed"})
	next.wantKept(blobs{"open": "half"})
}

// The worker dies when the draft's journal has the new name, and the inode table has not.
func TestReplayedRenameOfAPendingFileStoresItOnce(t *testing.T) {
	k := mountWith(t, blobs{"f": "old"}, writeBack)
	k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Stall})
	k.wantFile("f", "old")
	k.save("tmp", replacing, "new")
	table, err := os.ReadFile(k.table)
	noError(t, err)
	noError(t, k.rename("tmp", "f", 0))
	k.kill(k)
	noError(t, os.WriteFile(k.table, table, 0o600))

	stores := k.requests(func() {
		k.startWorker()
		k.options.Resumed = true
		k.serve(k)
		noError(t, k.send(inode.RootID, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			h.Unique |= replayedBit
			return fs.Rename(nil, &fuse.RenameIn{InHeader: h, Newdir: inode.RootID}, "tmp", "f")
		}))
		k.wantFile("f", "new")
		noError(t, k.drain())
	}, testbed.Changes...)
	wantSame(t, "the changes sent", stores, 1)
	k.want(blobs{"f": "new"})
}
