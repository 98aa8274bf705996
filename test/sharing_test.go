package test

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"blobfused/internal/testbed"
)

func TestTenMountsDownloadABlobOnce(t *testing.T) {
	b := newBed(t)
	data := noise(1, 24*mib)
	b.Store.Put("blob", data)
	var mounts []*Mount
	for i := range 10 {
		mounts = append(mounts, b.Mount("-o", []string{"rw", "ro"}[i%2]))
	}
	b.Proxy.SetLink(testbed.Link{Latency: 20 * time.Millisecond})
	b.Proxy.Reset()
	var readers errgroup.Group
	for _, m := range mounts {
		readers.Go(func() error {
			got, err := os.ReadFile(m.Path("blob"))
			if err == nil && string(got) != data {
				return fmt.Errorf("%s gave other bytes", m.Dir)
			}
			return err
		})
	}
	check(t, readers.Wait())
	wantAtMost(t, "bytes downloaded", b.Proxy.Counts().Down, int64(len(data))+64*kib)
}

func TestCommitShowsInOtherMountsAtOnce(t *testing.T) {
	b := newBed(t)
	b.Store.PutAll(map[string]string{"d/old": "first", "d/stays": ""})
	writer := b.Mount()
	others := []*Mount{b.Mount(), b.Mount("-o", "ro")}
	// Each step leaves the others' caches, the kernel's included, warm for the next.
	everywhere := func(want func(*Mount)) {
		t.Helper()
		for _, m := range others {
			want(m)
		}
	}
	everywhere(func(m *Mount) { m.WantFile("d/old", "first"); m.WantNoFile("d/new"); m.WantList("d", "old", "stays") })
	for i := range 50 {
		text := noise(byte(i), 5+i/2) // the size changes every other time
		writer.Write("d/old", text)
		everywhere(func(m *Mount) { m.WantFile("d/old", text) })
	}
	writer.Write("d/new", "new")
	everywhere(func(m *Mount) { m.WantFile("d/new", "new"); m.WantList("d", "new", "old", "stays") })
	check(t, os.Chmod(writer.Path("d/new"), 0o600))
	everywhere(func(m *Mount) { wantEqual(t, "the mode", m.Stat("d/new").Mode&0o777, 0o600) })
	writer.Rename("d/new", "d/old")
	everywhere(func(m *Mount) { m.WantFile("d/old", "new"); m.WantNoFile("d/new") })
	writer.Remove("d/old")
	everywhere(func(m *Mount) { m.WantNoFile("d/old"); m.WantList("d", "stays"); m.WantNoFile("e") })
	writer.Rename("d", "e")
	everywhere(func(m *Mount) { m.WantNoFile("d"); m.WantList("e", "stays"); m.WantList(".", "e/") })
}

func TestNewMountSeesEverythingCommittedBeforeIt(t *testing.T) {
	old := mountWith(t, map[string]string{"changed": "old", "gone": ""})
	old.WantList(".", "changed", "gone")
	old.WantFile("changed", "old")
	old.Store.PutAll(map[string]string{"changed": "new", "added": ""})
	old.Store.Delete("gone")
	m := old.Mount()
	m.WantFile("changed", "new")
	m.WantList(".", "added", "changed")
}

func TestCachedBytesNeedReadPermission(t *testing.T) {
	b := newBed(t)
	data := noise(1, mib)
	b.Store.PutAll(map[string]string{"secret": data, "small": "text"})
	b.Store.Put("link", "target", "is_symlink", "true")
	owner := b.Mount()
	owner.WantFile("secret", data)
	owner.WantFile("small", "text")
	owner.Write("written", "text")
	_, err := os.Readlink(owner.Path("link"))
	check(t, err)

	for _, mode := range []string{"rw", "ro"} {
		lister := b.MountSAS("l", "-o", mode)
		lister.WantList(".", "link", "secret", "small", "written")
		for _, name := range []string{"secret", "small", "written"} {
			got, err := os.ReadFile(lister.Path(name))
			wantErr(t, "reading "+name, err, syscall.EACCES)
			wantEqual(t, "bytes read", len(got), 0)
		}
		_, err = os.Readlink(lister.Path("link"))
		wantErr(t, "readlink", err, syscall.EACCES)
	}

	reader := b.MountSAS("rl")
	b.Proxy.Reset()
	reader.WantFile("secret", data)
	wantAtMost(t, "bytes downloaded again for a mount that may read", b.Proxy.Counts().Down, 16*kib)
}

func TestSASGivesJustItsPermissions(t *testing.T) {
	b := newBed(t)
	b.Store.Put("file", "text")
	reader := b.MountSAS("rl")
	wantErr(t, "write", os.WriteFile(reader.Path("file"), []byte("refused"), 0o644), syscall.EACCES)
	wantErr(t, "unlink", syscall.Unlink(reader.Path("file")), syscall.EACCES)
	wantErr(t, "mkdir", os.Mkdir(reader.Path("dir"), 0o755), syscall.EACCES)
	reader.WantFile("file", "text")

	full := b.MountSAS("racwdl")
	full.Sh(`mkdir d; echo -n a >d/a; mv file d/b; echo -n c >c; mv c d/a; echo -n ! >>d/b; mv d e`)
	b.Store.WantBlobs(map[string]string{"e/a": "c", "e/b": "text!"})
}

func TestCacheLastsAcrossRestarts(t *testing.T) {
	data := noise(1, 5*mib)
	m := mountWith(t, map[string]string{"read": data})
	m.WantFile("read", data)
	m.Write("written", data)
	wantEqual(t, "the exit status", m.Supervisor.Stop().Code, 0)

	m = m.Mount()
	m.Proxy.Reset()
	m.WantFile("read", data)
	m.WantFile("written", data)
	wantAtMost(t, "bytes downloaded", m.Proxy.Counts().Down, 16*kib)
}
