package test

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

func TestRenameMovesNoDataThroughTheClient(t *testing.T) {
	data := noise(1, 20*mib)
	m := mountWith(t, map[string]string{"a": data, "taken": "old", "dir/b": data})
	m.Proxy.Reset()
	m.Rename("a", "fresh")
	m.Rename("fresh", "taken")
	m.Rename("dir", "moved")
	counts := m.Proxy.Counts()
	wantAtMost(t, "bytes moved", counts.Up+counts.Down, 64*kib)
	m.Store.WantBlobs(map[string]string{"taken": data, "moved/b": data})
}

func TestRenameKeepsCachedBytes(t *testing.T) {
	data := noise(1, 5*mib)
	m := mountEmpty(t)
	m.Mkdir("d")
	m.Write("d/a", data)
	m.Rename("d/a", "d/b")
	m.Rename("d", "e")
	m.Remount()
	m.WantFile("e/b", data)
	wantAtMost(t, "bytes downloaded", m.Proxy.Counts().Down, 64*kib)
}

func TestReplacedDestinationIsNeverSeenEmpty(t *testing.T) {
	eachSize(t, func(t *testing.T, data string) {
		m := mountWith(t, map[string]string{"new": data, "taken": "old"})
		m.Proxy.CopyAsynchronously(2, testbed.CopySucceeds)
		var looks atomic.Int32
		m.Proxy.Inject(testbed.Rule{Do: testbed.After(func(r *testbed.Request) {
			looks.Add(1)
			if seen, err := m.Store.Raw.Get(t.Context(), "taken"); err != nil || string(seen) != "old" && string(seen) != data {
				t.Errorf("after a %s the destination has %d bytes (%v)", r.Kind, len(seen), err)
			}
		})})
		m.Rename("new", "taken")
		m.Proxy.Heal()
		m.Store.WantBlobs(map[string]string{"taken": data})
		if looks.Load() == 0 {
			t.Error("the destination was never looked at")
		}
	})
}

func TestSourceGoesOnlyOnceItsCopyIsSafe(t *testing.T) {
	for _, outcome := range []testbed.CopyOutcome{testbed.CopySucceeds, testbed.CopyFails, testbed.CopyAborts} {
		t.Run(string(outcome), func(t *testing.T) {
			want := map[string]string{"file": "one", "dir/a": "two"}
			m := mountWith(t, want)
			m.Proxy.CopyAsynchronously(3, outcome)
			fileErr, dirErr := unix.Rename(m.Path("file"), m.Path("file2")), unix.Rename(m.Path("dir"), m.Path("dir2"))
			if outcome == testbed.CopySucceeds {
				check(t, fileErr)
				check(t, dirErr)
				want = map[string]string{"file2": "one", "dir2/a": "two"}
			} else {
				wantErr(t, "renaming the file", fileErr, unix.EIO)
				wantErr(t, "renaming the directory", dirErr, unix.EIO)
			}
			m.Store.WantBlobs(want)
			for name, text := range want {
				m.WantFile(name, text)
			}
		})
	}
}

func TestRenameSparesASourceThatChangedMeanwhile(t *testing.T) {
	for from, blob := range map[string]string{"file": "file", "dir": "dir/a"} {
		m := mountWith(t, map[string]string{blob: "old"})
		m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Copy}, Times: 1, Do: testbed.After(func(*testbed.Request) {
			if err := m.Store.Raw.Put(t.Context(), blob, []byte("theirs"), nil); err != nil {
				t.Error(err)
			}
		})})
		err := unix.Rename(m.Path(from), m.Path("moved"))
		blobs := m.Store.Blobs()
		if blobs[blob] != "theirs" && blobs[strings.Replace(blob, from, "moved", 1)] != "theirs" {
			t.Errorf("renaming %s gave %v and lost the other writer's bytes: %q", from, err, blobs)
		}
	}
}

func TestRenameFlagsAndErrors(t *testing.T) {
	m := mountWith(t, map[string]string{"a": "A", "b": "B", "full/x": "X", "tree/y": "Y"})
	m.Mkdir("empty")
	rename := func(from, to string, flags uint) error {
		return unix.Renameat2(unix.AT_FDCWD, m.Path(from), unix.AT_FDCWD, m.Path(to), flags)
	}
	wantErr(t, "NOREPLACE", rename("a", "b", unix.RENAME_NOREPLACE), unix.EEXIST)
	wantErr(t, "EXCHANGE", rename("a", "b", unix.RENAME_EXCHANGE), unix.EINVAL)
	wantErr(t, "onto a full directory", rename("tree", "full", 0), unix.ENOTEMPTY)
	m.WantNoFile("theirs")
	m.Store.Put("theirs", "T")
	wantErr(t, "NOREPLACE onto a blob that the mount has not seen", rename("a", "theirs", unix.RENAME_NOREPLACE), unix.EEXIST)
	check(t, rename("a", "c", unix.RENAME_NOREPLACE))
	check(t, rename("tree", "empty", 0))
	m.WantNoFile("unseen")
	m.Store.Put("unseen", "U")
	check(t, rename("b", "unseen", 0))
	m.Store.WantBlobs(map[string]string{"c": "A", "unseen": "B", "theirs": "T", "full/x": "X", "empty/y": "Y"})
}

func TestDirectoryRenameKeepsEverythingInIt(t *testing.T) {
	m := mountWith(t, map[string]string{"d/implicit/f": "1", "d/slash/": "", "d2/other": "2"})
	m.Sh(`cd d; mkdir -m 700 empty; ln -s implicit/f link; mkfifo fifo; echo text >file; chmod 600 file; touch -d @1000 file empty`)
	const describe = `cd "$1"; find . -mindepth 1 -printf '%p %y %m %l\n' | sort; stat -c %Y file empty`
	before := m.Sh(describe, "d")
	wantEqual(t, "a working directory that moves", m.Sh(`cd d/implicit; mv ../../d ../../e; cat f; basename "$(dirname "$(pwd -P)")"`), "1e\n")
	other := m.Elsewhere().Mount()
	wantEqual(t, "the tree", other.Sh(describe, "e"), before)
	other.WantList(".", "d2/", "e/")
}

func TestDirectoryRenameWorksWithoutBatches(t *testing.T) {
	m := mountWith(t, numbered("from/", 20))
	refused := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Batch}, Do: testbed.Fail(http.StatusBadRequest, "FeatureNotSupported")})
	m.Rename("from", "to")
	wantEqual(t, "batches tried", refused.Hits(), 1)
	blobs := m.Store.Blobs()
	wantEqual(t, "the blobs", []any{len(blobs), blobs["to/0019"]}, []any{20, "from/0019"})
}

func TestDirectoryRenameLosesNoFileWhicheverRequestFails(t *testing.T) {
	files := []string{"a", "b", "sub/c", "sub/deep/d"}
	refuse := testbed.Fail(http.StatusForbidden, "AuthorizationPermissionMismatch")
	for name, rule := range map[string]testbed.Rule{
		"that one refused":          {Times: 1, Do: refuse},
		"all from there on refused": {Do: refuse},
		"landed, then refused":      {Times: 1, Do: testbed.AfterLanding(nil, refuse)},
		"its reply lost":            {Times: 1, Do: testbed.DropReply},
	} {
		t.Run(name, func(t *testing.T) {
			m := mountEmpty(t)
			for n := 0; ; n++ {
				from, to := fmt.Sprint(n, "/from/"), fmt.Sprint(n, "/to/")
				m.Mkdir(from + "sub/deep")
				for _, file := range files {
					m.Write(from+file, file)
				}
				rule.Skip = n
				fault := m.Proxy.Inject(rule)
				err := unix.Rename(m.Path(from), m.Path(to))
				fault.Remove()
				if name == "its reply lost" {
					check(t, err)
				}
				for _, file := range files {
					wantUnderOneName(m, file, from+file, to+file, err == nil)
				}
				if fault.Hits() == 0 {
					check(t, err)
					return
				}
			}
		})
	}
}

// wantUnderOneName checks that storage and the mount both still have a file
// whose rename may have failed.
func wantUnderOneName(m *Mount, text, from, to string, renamed bool) {
	m.t.Helper()
	if renamed && m.Store.Has(from) {
		m.t.Fatalf("the rename succeeded, and left %s", from)
	}
	var stored, shown bool
	for _, name := range []string{from, to} {
		data, _ := m.Store.Raw.Get(m.t.Context(), name)
		stored = stored || string(data) == text
		data, _ = os.ReadFile(m.Path(name))
		shown = shown || string(data) == text
	}
	if !stored || !shown {
		m.t.Fatalf("%s is lost (in storage: %v, in the mount: %v)", from, stored, shown)
	}
}
