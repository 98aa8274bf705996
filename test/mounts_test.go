package test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

func TestMountIsLiveTheInstantItReturns(t *testing.T) {
	needRoot(t)
	b := newPlainBed(t)
	b.Store.Put("present", "text")
	dir, bound := tempDir(t), tempDir(t)
	for range 200 {
		m := b.MountAt(dir, nil)
		check(t, unix.Mount(dir, bound, "", unix.MS_BIND, ""))
		wantText(t, "the file in the bind mount", readOrEmpty(filepath.Join(bound, "present")), "text")
		check(t, unix.Unmount(bound, unix.MNT_DETACH))
		m.Unmount()
	}
}

func TestContainersStayApartInOneTmpPath(t *testing.T) {
	first := newBed(t)
	// The third differs from the first in its account alone.
	twin, err := azurite.NewStoreIn(t.Context(), testbed.SecondAccount, first.Store.Raw.Container)
	check(t, err)
	second, third := *first, *first
	second.Store, third.Store = first.OtherContainer().Store, ownStore(t, twin)

	tmp := tempDir(t)
	shell(tmp, `mkdir root "$1"; echo mine | tee same root/same "$1/same"`, twin.Container).Must(t)
	inventory := shell(tmp, `stat -c '%n %s %a %i %y' same root/same "$1/same"; cat same root/* "$1"/*`, twin.Container)
	before := inventory.Must(t)

	contents := []string{"one", "two", "six"}
	var mounts []*Mount
	for i, b := range []*Bed{first, &second, &third} {
		b.Store.Put("same", contents[i])
		mounts = append(mounts, b.Mount("--tmp-path="+tmp))
	}
	for i, m := range mounts {
		m.WantFile("same", contents[i])
		m.Write("new", contents[i])
	}
	for i, m := range mounts {
		m.Remount()
		m.WantFile("new", contents[i])
		m.Store.WantBlobs(map[string]string{"same": contents[i], "new": contents[i]})
		m.Unmount()
	}
	wantEqual(t, "the files that were in tmp-path", inventory.Must(t), before)
}

func TestWriteOutlivesUnmountOfASibling(t *testing.T) {
	b := newBed(t)
	first, second := b.Mount(), b.Mount()
	data := noise(1, 10*mib)
	f := second.Create("file")
	f.Write(data[:9*mib])
	first.Unmount()
	f.Write(data[9*mib:])
	f.Close()
	b.Store.WantBlobs(map[string]string{"file": data})
}

func TestBadMountsFailQuicklyWithTheirOwnMessages(t *testing.T) {
	b := newBed(t)
	b.Supervisor.Start()
	expired, err := b.Store.Raw.SAS("rl", time.Now().Add(-48*time.Hour))
	check(t, err)
	closed, silent := b.OtherContainer(), b.OtherContainer()
	closed.Proxy.Close()
	silent.Proxy.BlackHole()
	missing := b.OtherContainer()
	check(t, missing.Store.Raw.Remove(t.Context()))

	cases := []struct {
		bed   *Bed
		env   []string
		cause string
	}{
		{b, []string{"AZURE_STORAGE_ACCESS_KEY=" + testbed.SecondAccount.Key}, "key"},
		{b, withSAS(expired), "expired"},
		{missing, nil, "container"},
		{closed, nil, "refused"},
		{silent, nil, "answer"},
	}
	var messages []string
	for _, c := range cases {
		dir := tempDir(t)
		r := c.bed.MountCommand(dir, c.env).Run(t)
		if r.Code == 0 || !strings.Contains(r.Stderr, c.cause) || isMounted(dir) {
			t.Errorf("want a failure that says %q, and no mount; got %v", c.cause, r)
		}
		wantAtMost(t, "the time to fail", r.Took, 10*time.Second)
		messages = append(messages, strings.NewReplacer(dir, "", c.bed.Store.Raw.Container, "", c.bed.Proxy.URL, "").Replace(r.Stderr))
	}
	slices.Sort(messages)
	wantEqual(t, "distinct messages", len(slices.Compact(messages)), len(cases))
	wantEqual(t, "mounts in the status", len(b.Supervisor.Status().Mounts), 0)
}

func TestCacheAndMountMayNotHoldEachOther(t *testing.T) {
	b := newBed(t)
	tmp := tempDir(t)
	live := b.Mount("--tmp-path=" + tmp)
	live.Mkdir("folder")
	cache := b.Supervisor.Status().Caches[0].Path
	link := filepath.Join(tempDir(t), "link")
	check(t, os.Symlink(live.Path("folder"), link))
	own := tempDir(t)
	check(t, os.Mkdir(filepath.Join(cache, "point"), 0o755))

	for name, c := range map[string]struct{ dir, tmp string }{
		"the cache inside its own mount":     {own, filepath.Join(own, "cache")},
		"the cache on its own mount":         {own, own},
		"the cache inside another mount":     {own, live.Path("folder")},
		"the same through a symlink":         {own, link},
		"the mount inside another's cache":   {filepath.Join(cache, "point"), tempDir(t)},
		"the mount on top of another's root": {tmp, tempDir(t)},
	} {
		r := b.OtherContainer().MountCommand(c.dir, nil, "--tmp-path="+c.tmp, "-o", "nonempty").Run(t)
		if r.Code == 0 || isMounted(c.dir) || !strings.Contains(r.Stderr, "cache") {
			t.Fatalf("%s: %v", name, r)
		}
	}
	wantEqual(t, "the blobs", b.Store.Names(), []string{"folder"})
}

func TestSubdirectoryMountSeesAndChangesNothingElse(t *testing.T) {
	m := mountWith(t, map[string]string{"top": "0", "sub/in": "1", "subway/out": "2"}, "--subdirectory=sub")
	m.WantList(".", "in")
	m.Write("new", "3")
	m.Rename("in", "moved")
	m.Store.WantBlobs(map[string]string{"top": "0", "sub/moved": "1", "sub/new": "3", "subway/out": "2"})
}

func TestReadOnlyMountChangesNothing(t *testing.T) {
	m := mountWith(t, map[string]string{"d/file": "text"}, "-o", "ro")
	file := m.Path("d/file")
	for what, err := range map[string]error{
		"create":   os.WriteFile(m.Path("new"), nil, 0o644),
		"write":    os.WriteFile(file, nil, 0o644),
		"truncate": os.Truncate(file, 0),
		"chmod":    os.Chmod(file, 0o600),
		"unlink":   unix.Unlink(file),
		"mkdir":    os.Mkdir(m.Path("dir"), 0o755),
		"rename":   unix.Rename(file, m.Path("moved")),
		"setxattr": unix.Setxattr(file, "user.a", nil, 0),
	} {
		wantErr(t, what, err, unix.EROFS)
	}
	m.WantFile("d/file", "text")
	wantEqual(t, "requests that change something", m.Proxy.Counts().Total(testbed.Changes...), 0)
}
