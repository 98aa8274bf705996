package cache

import (
	"bytes"
	"log/slog"
	"math/rand/v2"
	"os"
	"testing"

	"blobfused/azure"
	"blobfused/cache/internal/room"
	"blobfused/internal/origin"
	"blobfused/internal/testbed"
)

// writeBed is a mount's view of a container on an in-process origin, and a draft of the blob "file".
type writeBed struct {
	*Draft
	t       *testing.T
	origin  *origin.Origin
	storage *testbed.Store
	client  *azure.Client

	state string
	place Place
	mount *View
}

const testUnit = 64 << 10

// newWriteBed starts with a new file, in a cache that has room for every test's.
func newWriteBed(t *testing.T) *writeBed { return newLimitedWriteBed(t, 1<<30) }

func newLimitedWriteBed(t *testing.T, hardLimit int64) *writeBed {
	o, err := origin.Start()
	must(t, err)
	t.Cleanup(o.Close)
	o.Add("c")
	ca, err := os.ReadFile(o.CAFile)
	must(t, err)
	b := &writeBed{t: t, origin: o, state: t.TempDir()}
	b.place = Place{Endpoint: o.Endpoint(), Container: "c", Root: t.TempDir(), Limit: hardLimit, HardLimit: true}
	b.storage, err = o.Store("c")
	must(t, err)
	b.client, err = azure.NewPool().Client(azure.Options{
		Endpoint: o.Endpoint(), Account: testbed.DevAccount.Name, Container: "c", CACerts: string(ca),
		Credential: azure.Credential{Kind: "key", Key: testbed.DevAccount.Key},
	})
	must(t, err)
	b.start("run")
	t.Cleanup(b.stop)
	b.newDraft(Target{Name: "file"}, false)
	return b
}

// start mounts the container in a worker of the given run of the supervisor.
func (b *writeBed) start(run string) {
	c, err := NewDisk(b.state, run, slog.New(slog.DiscardHandler)).Open(b.place, false)
	must(b.t, err)
	b.mount = c.View(b.client, "mount of "+run, Scope{}, func(err error) { b.t.Error(err) })
}

// stop leaves the drafts' files as they are.
func (b *writeBed) stop() {
	b.mount.Close()
	b.mount.c.disk.unload(b.mount.c)
}

// restart replaces the supervisor, and returns the entries that the new one finds.
func (b *writeBed) restart() []Entry {
	b.stop()
	b.start("next run")
	return b.mount.c.Entries()
}

// newDraft replaces the bed's draft.
func (b *writeBed) newDraft(t Target, keep bool) {
	if b.Draft != nil {
		b.Discard()
	}
	var err error
	b.Draft, err = b.mount.NewDraft(t, azure.Props{}, keep)
	must(b.t, err)
	b.head.Unit = testUnit
	must(b.t, b.saveLocked())
}

// putBlob stores the blob as another machine would, and returns that version.
func (b *writeBed) putBlob(data []byte) *azure.Blob {
	must(b.t, b.storage.Put(b.t.Context(), "file", data, nil))
	blob, err := b.client.Stat(b.t.Context(), "file")
	must(b.t, err)
	return blob
}

// edit stores the blob, and starts a draft from it.
func (b *writeBed) edit(data []byte) { b.newDraft(Target{Name: "file", Base: b.putBlob(data)}, true) }

func (b *writeBed) writeAt(off int, data []byte) {
	b.t.Helper()
	must(b.t, b.WriteAt(b.t.Context(), data, int64(off)))
}

func (b *writeBed) tryCommit(when Occasion) error {
	_, err := b.Commit(b.t.Context(), when)
	return err
}

// successor returns the draft as the next worker would find it, were this one to die now.
func (b *writeBed) successor() *Draft {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.successorLocked()
}

func (b *writeBed) successorLocked() *Draft {
	c := newContainer(b.c.disk, b.c.place)
	c.unowned = room.New().Add(cleanBytes{b.c}, room.Terms{}).Unowned()
	must(b.t, c.drafts.Make())
	defer c.drafts.Close()
	must(b.t, c.loadDrafts())
	return c.journals[b.id]
}

// wantStored commits the draft, and checks its blob.
func (b *writeBed) wantStored(want []byte) {
	b.t.Helper()
	must(b.t, b.tryCommit(Now))
	b.wantBlob(want)
}

func (b *writeBed) wantBlob(want []byte) {
	b.t.Helper()
	must(b.t, b.origin.Verify("c"))
	got, err := b.storage.Get(b.t.Context(), b.State().Name)
	must(b.t, err)
	b.wantSame("storage", got, want)
}

func (b *writeBed) wantContent(want []byte) {
	b.t.Helper()
	got := make([]byte, len(want)+1)
	n, err := b.ReadAt(b.t.Context(), got, 0)
	must(b.t, err)
	b.wantSame("the draft", got[:n], want)
}

func (b *writeBed) wantSame(what string, got, want []byte) {
	b.t.Helper()
	if !bytes.Equal(got, want) {
		b.t.Fatalf("%s has %d bytes that are not the %d expected", what, len(got), len(want))
	}
}

func randomBytes(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}
