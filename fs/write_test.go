package fs

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

type blobs = map[string]string

func TestNewFileIsStoredAtCloseInOneRequest(t *testing.T) {
	k := mountWith(t, nil)
	f := k.open("f", replacing).write("text")
	k.want(blobs{})
	k.wantFile("f", "text")
	wantSame(t, "the requests", k.requests(func() { noError(t, f.close()) }), 1)
	k.want(blobs{"f": "text"})
}

func TestLargeFileIsStoredAndPatched(t *testing.T) {
	k, text := mountWith(t, nil), lines(17<<20)
	k.save("f", replacing, text)
	k.want(blobs{"f": text})

	f := k.open("f", os.O_RDWR)
	k.proxy.Reset()
	noError(t, f.writeAt("patch", 9<<20))
	text = text[:9<<20] + "patch" + text[9<<20+5:]
	f.wantText(text)
	noError(t, f.close())
	k.want(blobs{"f": text})
	if up := k.proxy.Counts().Up; up > 9<<20 {
		t.Errorf("a patch of one block uploaded %d bytes", up)
	}
}

func TestMappedPageDoesNotUndoADirectWrite(t *testing.T) {
	k := mountWith(t, blobs{"f": "old"})
	appender, mapper := k.open("f", os.O_WRONLY|os.O_APPEND), k.open("f", os.O_RDWR)
	k.dirtyPage.Store(new(func() {
		noError(t, k.send(mapper.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			_, status := fs.Write(nil, &fuse.WriteIn{InHeader: h, Fh: mapper.handle, WriteFlags: fuse.WRITE_CACHE}, []byte("OLD\x00\x00"))
			return status
		}))
	}))
	appender.write("new")
	noError(t, mapper.close())
	noError(t, appender.close())
	k.want(blobs{"f": "OLDnew"})
}

func TestTruncateAndFallocate(t *testing.T) {
	k := mountWith(t, blobs{"f": "0123456789"})
	noError(t, k.truncate("f", 4))
	k.want(blobs{"f": "0123"})
	noError(t, k.truncate("f", 6))
	k.want(blobs{"f": "0123\x00\x00"})

	f := k.open("f", os.O_RDWR)
	fallocate := func(mode uint32, offset, length uint64) error {
		return k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			return fs.Fallocate(nil, &fuse.FallocateIn{InHeader: h, Fh: f.handle, Mode: mode, Offset: offset, Length: length})
		})
	}
	noError(t, fallocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 1, 2))
	noError(t, fallocate(0, 0, 8))
	wantError(t, "collapsing a range", fallocate(unix.FALLOC_FL_COLLAPSE_RANGE, 0, 1), syscall.EOPNOTSUPP)
	noError(t, f.close())
	k.want(blobs{"f": "0\x00\x003\x00\x00\x00\x00"})
}

func TestWriteAfterSomeoneElsesWrite(t *testing.T) {
	for _, c := range []struct {
		name         string
		before       blobs
		flags        int
		err          error
		stored, kept blobs
	}{
		{"an edit fails", blobs{"f": "old,"}, os.O_WRONLY, syscall.ESTALE, blobs{"f": "theirs,"}, blobs{"f": "old,ours"}},
		{"an exclusive create fails", nil, exclusive, syscall.EEXIST, blobs{"f": "theirs,"}, blobs{"f": "ours"}},
		{"O_TRUNC wins", blobs{"f": "old,"}, replacing, nil, blobs{"f": "ours"}, blobs{}},
		{"O_TRUNC wins on a new file", nil, replacing, nil, blobs{"f": "ours"}, blobs{}},
		{"an append follows it", blobs{"f": "old,"}, appending, nil, blobs{"f": "theirs,ours"}, blobs{}},
		{"an append to a new file follows it", nil, appending, nil, blobs{"f": "theirs,ours"}, blobs{}},
	} {
		t.Run(c.name, func(t *testing.T) {
			k := mountWith(t, c.before)
			if c.before != nil {
				k.wantFile("f", "old,")
			}
			f := k.open("f", c.flags).write("ours")
			k.put("f", "theirs,")
			wantError(t, "close", f.close(), c.err)
			k.want(c.stored)
			k.wantKept(c.kept)
			k.wantFile("f", c.stored["f"])
		})
	}
}

func TestAppendsOfTwoMachinesAllLand(t *testing.T) {
	s, want := newStorage(t, blobs{"log": lines(100 << 10)}), lines(100<<10)
	files := []*openFile{s.newMachine().mount().open("log", appending), s.newMachine().mount().open("log", appending)}
	for i, line := range strings.SplitAfter("a\nb\nc\nd\ne\nf", "\n") {
		noError(t, files[i%2].write(line).sync())
		want += line
	}
	s.want(blobs{"log": want})
}

func TestLoneWriterNeverFailsForALostRequestOrReply(t *testing.T) {
	faults := map[string]testbed.Action{
		"reset": testbed.Reset, "lost reply": testbed.DropReply, "500": testbed.Fail(http.StatusInternalServerError, "InternalError"),
	}
	old := lines(100 << 10)
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			k := mountWith(t, blobs{"replaced": "old", "log": old, "moved": "m", "gone": "g"})
			for _, work := range []func(){
				func() { k.save("new", exclusive, "n") },
				func() { k.save("replaced", replacing, "r") },
				func() { k.save("log", appending, "line") },
				func() { noError(t, k.chmod("log", 0o600)) },
				func() { noError(t, k.rename("moved", "there", 0)) },
				func() { noError(t, k.remove("gone")) },
				func() { noError(t, k.mkdir("dir")) },
			} {
				rule := k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Times: 1, Do: fault})
				work()
				wantSame(t, "the faults", rule.Hits(), 1)
			}
			k.want(blobs{"new": "n", "replaced": "r", "log": old + "line", "there": "m", "dir": ""})
			k.wantKept(blobs{})
		})
	}
}

func TestLostReplyAndAnotherWriter(t *testing.T) {
	t.Run("a later append shows that ours landed", func(t *testing.T) {
		s := newStorage(t, blobs{"log": "0"})
		k, other := s.newMachine().mount(), s.newMachine().mount()
		s.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Times: 1,
			Do: testbed.AfterLanding(func(*testbed.Request) { other.save("log", appending, "2") }, testbed.Reset)})
		k.save("log", appending, "1")
		s.want(blobs{"log": "012"})
		k.wantKept(blobs{})
	})
	t.Run("with no proof the close fails, and nothing is lost", func(t *testing.T) {
		k := mountWith(t, blobs{"f": "old"})
		k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Times: 1,
			Do: testbed.AfterLanding(func(*testbed.Request) { k.put("f", "theirs") }, testbed.Reset)})
		wantError(t, "close", k.open("f", replacing).write("ours").close(), syscall.ESTALE)
		k.want(blobs{"f": "theirs"})
		k.wantKept(blobs{"f": "ours"})
	})
}

func TestRefusedCommitKeepsTheBytesAndShowsTheOldFile(t *testing.T) {
	k := mountWith(t, blobs{"f": "old"})
	k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: testbed.Fail(http.StatusForbidden, "AuthorizationPermissionMismatch")})
	f := k.open("f", replacing).write("new")
	wantError(t, "fsync", f.sync(), syscall.EACCES)
	wantError(t, "a later write", f.writeAt("more", 3), syscall.EACCES)
	wantError(t, "close", f.close(), syscall.EACCES)
	k.want(blobs{"f": "old"})
	k.wantKept(blobs{"f": "new"})
	k.wantFile("f", "old")
	if status := k.mount.Status(); status.LastError == "" {
		t.Errorf("the status has no error: %+v", status)
	}
}

func TestWriteBackCloseDoesNotWaitForStorage(t *testing.T) {
	k, gate := mountWith(t, nil, writeBack), testbed.NewGate()
	k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Do: gate.Hold})
	k.save("f", replacing, "text")
	wantSame(t, "the pending files", k.mount.Status().Pending, 1)
	k.wantFile("f", "text")
	k.want(blobs{})
	gate.Open()
	noError(t, k.drain())
	k.want(blobs{"f": "text"})
}

func TestWriteBackNeverOverwritesALaterWrite(t *testing.T) {
	k := mountWith(t, blobs{"f": "old", "other": ""}, writeBack)
	k.proxy.Inject(testbed.Rule{Kinds: testbed.Changes, Times: 1, Do: testbed.Before(func(*testbed.Request) { k.put("f", "later") })})
	k.save("f", replacing, "ours")
	waitFor(t, "the upload to end", func() bool { return k.mount.Status().Pending == 0 })
	k.want(blobs{"f": "later", "other": ""})
	k.wantKept(blobs{"f": "ours"})
	other := k.open("other", os.O_RDONLY)
	wantError(t, "the mount's next fsync", other.sync(), syscall.ESTALE)
	noError(t, other.sync())
}

func TestFlushIntervalCommitsALogThatStaysOpen(t *testing.T) {
	k := mountWith(t, nil, func(o *Options) { o.FlushInterval = time.Millisecond })
	f, want := k.open("log", appending), ""
	for _, part := range []string{"first\n", lines(100 << 10), "last\n"} {
		f.write(part)
		want += part
		waitFor(t, "the flush", func() bool { return k.blobs()["log"] == want })
	}
	noError(t, f.close())
}

func TestDrainStoresOpenFiles(t *testing.T) {
	k := mountWith(t, nil)
	k.open("f", replacing).write("text")
	noError(t, k.drain())
	k.want(blobs{"f": "text"})
}

func TestTmpfileIsStoredOnlyOnceItIsLinked(t *testing.T) {
	k := mountWith(t, blobs{"stored": "text"})
	var out fuse.CreateOut
	noError(t, k.at(".", func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.Tmpfile(nil, &fuse.CreateIn{InHeader: h, Mode: 0o600}, &out)
	}))
	f := &openFile{k: k, node: out.NodeId, handle: out.Fh, flags: syscall.O_RDWR}
	noError(t, f.write("temporary").sync())
	k.want(blobs{"stored": "text"})
	link := func(node uint64, name string) error {
		return k.make(name, func(fs fuse.RawFileSystem, h fuse.InHeader, base string) fuse.Status {
			return fs.Link(nil, &fuse.LinkIn{InHeader: h, Oldnodeid: node}, base, &fuse.EntryOut{})
		})
	}
	noError(t, link(f.node, "named"))
	wantError(t, "a hard link", link(k.open("stored", os.O_RDONLY).node, "second"), syscall.EPERM)
	k.want(blobs{"stored": "text", "named": "temporary"})
}

func TestReadOnlyMountChangesNothing(t *testing.T) {
	k := mountWith(t, blobs{"f": "text"}, readOnly)
	_, openErr := k.tryOpen("f", os.O_WRONLY)
	_, createErr := k.tryOpen("new", replacing)
	for what, err := range map[string]error{
		"open": openErr, "create": createErr, "mkdir": k.mkdir("d"), "unlink": k.remove("f"),
		"rename": k.rename("f", "g", 0), "chmod": k.chmod("f", 0o600), "truncate": k.truncate("f", 0),
	} {
		wantError(t, what, err, syscall.EROFS)
	}
	k.want(blobs{"f": "text"})
}

func TestOverwriteLeavesADirectoryThatTookTheName(t *testing.T) {
	k := mountWith(t, nil)
	f := k.open("name", replacing).write("ours")
	other := k.newMachine().mount()
	noError(t, other.mkdir("name"))
	other.save("name/theirs", replacing, "theirs")
	wantError(t, "close", f.close(), syscall.ESTALE)
	k.want(blobs{"name": "", "name/theirs": "theirs"})
	k.wantKept(blobs{"name": "ours"})
}
