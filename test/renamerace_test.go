package test

import (
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"blobfused/internal/testbed"
)

func TestRenameNeverPublishesTheSourcesOldBytes(t *testing.T) {
	m := mountWith(t, map[string]string{"final": "good"}, "--write-back")
	m.Write("tmp", "") // mktemp
	m.Store.AwaitBlob(patience, "tmp", "")
	holdAt(m, testbed.Rule{Kinds: []testbed.Kind{testbed.Put}}, false)
	m.Write("tmp", "new")
	done := make(chan error, 1)
	go func() { done <- os.Rename(m.Path("tmp"), m.Path("final")) }()
	select {
	case <-done:
	case <-time.After(3 * time.Second):
	}
	if got := m.Store.Get("final"); got != "good" && got != "new" {
		t.Errorf("final is %q in storage", got)
	}
}

func TestDirectoryRollbackKeepsTheOnlyCopy(t *testing.T) {
	a := mountWith(t, map[string]string{"tmp/x": "x", "tmp/y": "y"})
	b := a.Elsewhere().Mount()
	gate := holdAt(a, testbed.Rule{Kinds: []testbed.Kind{testbed.Copy}}, false)
	done := make(chan error, 1)
	go func() { done <- syscall.Rename(a.Path("tmp"), a.Path("out")) }()
	awaitGate(t, gate)
	b.Rename("tmp", "out")
	check(t, os.Chmod(b.Path("out/x"), 0o600))
	gate.Open()
	t.Log("the slower rename:", <-done)
	a.Store.WantBlobs(map[string]string{"out/x": "x", "out/y": "y"})
}

func TestFailedRenameShowsWhatStorageHas(t *testing.T) {
	b := newBed(t)
	b.Store.PutAll(map[string]string{"a": "new", "b": "old"})
	m := b.MountSAS("racwl")
	m.WantFile("b", "old")
	wantErr(t, "rename", syscall.Rename(m.Path("a"), m.Path("b")), syscall.EACCES)
	m.WantFile("b", m.Store.Get("b"))
}

func TestPeerSeesARenameDespiteAnOpenFile(t *testing.T) {
	a := mountWith(t, map[string]string{"d/x": "x"})
	b := a.Mount()
	b.WantFile("d/x", "x")
	b.Create("d/open").Write("text")
	a.Rename("d", "e")
	b.WantNoFile("d/x")
}

func TestRefusedRenameKeepsSocketsAlive(t *testing.T) {
	m := mountWith(t, map[string]string{"d/x": "x"})
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", m.Path("d/s"))
	check(t, err)
	defer func() { _ = listener.Close() }()
	_, err = m.Store.Raw.Lease(t.Context(), "d/x")
	check(t, err)
	wantErr(t, "rename", syscall.Rename(m.Path("d"), m.Path("e")), syscall.EBUSY)
	time.Sleep(time.Second)
	conn, err := new(net.Dialer).DialContext(t.Context(), "unix", m.Path("d/s"))
	check(t, err)
	check(t, conn.Close())
}
