package test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
)

func TestAttributesAreStoredAsAzCopyStoresThem(t *testing.T) {
	needRoot(t)
	m := mountEmpty(t)
	m.Sh(`echo text >file; mkdir dir; ln -s 'some/where else' link; mkfifo fifo; mknod char c 1 3; mknod block b 8 1`)
	check(t, unix.Mknod(m.Path("socket"), unix.S_IFSOCK|0o644, 0))
	m.Sh(`chown -h 1234:5678 *; chmod 4751 file; chmod 1770 dir; chmod 640 fifo char block socket; touch -hd @1600000000.123456789 *`)

	for name, want := range map[string]struct {
		mode uint32
		flag string
		rdev uint64
	}{
		"file":   {unix.S_IFREG | 0o4751, "", 0},
		"dir":    {unix.S_IFDIR | 0o1770, "hdi_isfolder", 0},
		"link":   {unix.S_IFLNK | 0o777, "is_symlink", 0},
		"fifo":   {unix.S_IFIFO | 0o640, "is_fifo", 0},
		"socket": {unix.S_IFSOCK | 0o640, "is_socket", 0},
		"char":   {unix.S_IFCHR | 0o640, "is_char_dev", unix.Mkdev(1, 3)},
		"block":  {unix.S_IFBLK | 0o640, "is_block_dev", unix.Mkdev(8, 1)},
	} {
		meta := m.Store.Stat(name).Meta
		wantEqual(t, name, []string{meta["permissions"], meta["posix_owner"], meta["posix_group"], meta["modtime"]},
			[]string{fmt.Sprint(want.mode), "1234", "5678", "1600000000123456789"})
		if want.flag != "" {
			wantEqual(t, name+": "+want.flag, meta[want.flag], "true")
		}
		if want.rdev != 0 {
			wantEqual(t, name+": posix_rdev", meta["posix_rdev"], fmt.Sprint(want.rdev))
		}
	}
	m.Store.WantBlob("link", "some/where else")

	const describe = `stat -c '%N %F %a %u:%g %t,%T %s %y' *`
	other := m.Elsewhere().Mount()
	wantEqual(t, "the attributes on another machine", other.Sh(describe), m.Sh(describe))
	wantEqual(t, "a line through the FIFO", other.Sh(`echo piped >fifo & cat fifo`), "piped\n")
}

func TestAttributesOfOtherToolsAreRead(t *testing.T) {
	b := newBed(t)
	b.Store.Put("azcopy", "", "Permissions", strconv.Itoa(unix.S_IFREG|0o640), "POSIX_Owner", "7", "posix_group", "8", "ModTime", "1500000000000000001")
	b.Store.Put("rclone", "", "mtime", "2020-02-03T04:05:06.789Z")
	b.Store.Put("garbage", "text", "permissions", "rwx", "posix_owner", "-1", "modtime", "yesterday")
	b.Store.Put("marker", "", "Hdi_IsFolder", "true")
	b.Store.Put("slash/", "")
	b.Store.Put("link", "azcopy", "Is_Symlink", "true")
	m := b.Mount("-o", "allow_other")

	st := m.Stat("azcopy")
	wantEqual(t, "AzCopy's file", []int64{int64(st.Mode), int64(st.Uid), int64(st.Gid), st.Mtim.Nano()}, []int64{unix.S_IFREG | 0o640, 7, 8, 1500000000000000001})
	st = m.Stat("rclone")
	wantEqual(t, "rclone's time", st.Mtim.Nano(), time.Date(2020, 2, 3, 4, 5, 6, 789e6, time.UTC).UnixNano())
	st = m.Stat("garbage")
	wantEqual(t, "the mode when none is stored", st.Mode, unix.S_IFREG|0o777)
	wantAtMost(t, "the age by Last-Modified", time.Since(time.Unix(st.Mtim.Unix())).Abs(), hangAfter)
	m.WantList(".", "azcopy", "garbage", "link", "marker/", "rclone", "slash/")
	m.WantList("slash")
	wantEqual(t, "the link", m.Sh(`readlink link`), "azcopy\n")
	m.Sh(`rmdir marker slash`)
	wantEqual(t, "the blobs", b.Store.Names(), []string{"azcopy", "garbage", "link", "rclone"})
}

func TestMountOptionsOverrideStoredAttributes(t *testing.T) {
	m := mountEmpty(t)
	m.Sh(`echo text >file; chmod 600 file; mkdir -m 700 dir`)
	wantEqual(t, "the attributes", m.Mount("-o", "uid=12,gid=34,umask=027").Sh(`stat -c '%a %u:%g' dir file`), "750 12:34\n750 12:34\n")
}

func TestKernelEnforcesModesForOtherUsers(t *testing.T) {
	needRoot(t)
	m := mountEmpty(t, "-o", "allow_other")
	m.Sh(`echo text >private; chmod 600 private; echo text >public; mkdir -m 2777 shared; chgrp 55 shared`)
	user := shell(m.Dir, `cat public; if cat private || echo >>public; then exit 1; fi; echo mine >shared/file; mkdir shared/dir`)
	user.User = &syscall.Credential{Uid: 1000, Gid: 1000}
	wantEqual(t, "what the user read", user.Must(t), "text\n")
	m.Remount()
	wantEqual(t, "what the user made", m.Sh(`stat -c '%a %u:%g' shared/dir shared/file`), "2755 1000:55\n644 1000:55\n")
}

func TestAttributesSetBeforeCloseTravelWithTheCommit(t *testing.T) {
	m := mountEmpty(t)
	f := m.Create("file")
	f.Write("text")
	check(t, f.Raw.Chmod(0o600))
	check(t, unix.Fsetxattr(f.FD(), "user.origin", []byte("here"), 0))
	when := time.Unix(1600000000, 5)
	check(t, os.Chtimes(m.Path("file"), when, when))
	f.Close()
	wantEqual(t, "changes sent", m.Proxy.Counts().Total(testbed.Changes...), 1)
	meta := m.Store.Stat("file").Meta
	wantEqual(t, "the metadata", []string{meta["permissions"], meta["modtime"], meta["origin"]}, []string{"33152", "1600000000000000005", "here"})

	m.Proxy.Reset()
	check(t, os.Chmod(m.Path("file"), 0o600))
	check(t, os.Chown(m.Path("file"), os.Getuid(), os.Getgid()))
	check(t, os.Chtimes(m.Path("file"), when, when))
	check(t, unix.Setxattr(m.Path("file"), "user.origin", []byte("here"), 0))
	m.Open("file", os.O_RDWR).Close()
	wantEqual(t, "changes sent for the same values", m.Proxy.Counts().Total(testbed.Changes...), 0)
}

func TestChmodDoesNotDisturbReadersOrTheCache(t *testing.T) {
	data := noise(1, 20*mib)
	m := mountWith(t, map[string]string{"file": data})
	before := m.Stat("file")
	f := m.Open("file", os.O_RDONLY)
	wantText(t, "the start", f.ReadAt(0, 100), data[:100])
	check(t, os.Chmod(m.Path("file"), 0o600)) // changes the ETag
	wantText(t, "the open file", f.ReadAll(), data)
	check(t, os.Chmod(m.Path("file"), 0o640))
	m.Remount()
	m.WantFile("file", data)
	wantAtMost(t, "bytes downloaded", m.Proxy.Counts().Down, 22*mib)
	wantEqual(t, "the mtime", m.Stat("file").Mtim, before.Mtim)
}

func TestWritingMovesMtime(t *testing.T) {
	m := mountEmpty(t)
	for _, edit := range []string{`echo more >>file`, `truncate -s 1 file`, `echo new >file`} {
		m.Sh(`echo text >file; touch -d @1000 file; ` + edit)
		stored, err := strconv.ParseInt(m.Store.Stat("file").Meta["modtime"], 10, 64)
		check(t, err)
		wantAtMost(t, "the age after "+edit, time.Since(time.Unix(0, stored)).Abs(), hangAfter)
		shown := m.Stat("file").Mtim
		wantEqual(t, "the mtime after "+edit, shown.Nano(), stored)
	}
}

func xattrs(t testing.TB, path string) map[string]string {
	t.Helper()
	buffer := make([]byte, 64*kib)
	n, err := unix.Llistxattr(path, buffer)
	check(t, err)
	all := map[string]string{}
	for name := range strings.FieldsFuncSeq(string(buffer[:n]), func(c rune) bool { return c == 0 }) {
		n, err := unix.Lgetxattr(path, name, buffer)
		check(t, err)
		all[name] = string(buffer[:n])
	}
	return all
}

func TestExtendedAttributesSurviveAnywhere(t *testing.T) {
	want := map[string]string{
		"user.plain": "value", "user.Plain": "other case", "user.xdg.origin-url": " spaced\n", "user.binary": "\x00\xff\x01",
		"user.empty": "", "user.größe": "é", "user.permissions": "0", "user.hdi_isfolder": "true", "user.1st": "digit",
	}
	m := mountWith(t, map[string]string{"file": "text", "implicit/child": ""})
	for _, name := range []string{"file", "implicit", "."} {
		// Of two names that differ in case, the first gets the plain key.
		for _, key := range slices.Backward(slices.Sorted(maps.Keys(want))) {
			check(t, unix.Setxattr(m.Path(name), key, []byte(want[key]), unix.XATTR_CREATE))
		}
	}
	wantEqual(t, "a plain key in storage", m.Store.Stat("file").Meta["plain"], "value")
	m.Sh(`echo more >>file; mv file moved; mv implicit dir`)
	other := m.Elsewhere().Mount()
	for _, name := range []string{"moved", "dir", "."} {
		wantEqual(t, "the attributes of "+name, xattrs(t, other.Path(name)), want)
	}
	other.WantList(".", "dir/", "moved")

	path := other.Path("moved")
	wantErr(t, "creating one that exists", unix.Setxattr(path, "user.plain", nil, unix.XATTR_CREATE), unix.EEXIST)
	wantErr(t, "replacing one that does not", unix.Setxattr(path, "user.none", nil, unix.XATTR_REPLACE), unix.ENODATA)
	wantErr(t, "removing one that does not", unix.Removexattr(path, "user.none"), unix.ENODATA)
	_, err := unix.Getxattr(path, "user.plain", make([]byte, 2))
	wantErr(t, "a short buffer", err, unix.ERANGE)
	for key := range maps.Keys(want) {
		check(t, unix.Removexattr(path, key))
	}
	other.Remount()
	wantEqual(t, "the attributes left", xattrs(t, path), map[string]string{})
}

func TestForeignMetadataShowsAsExtendedAttributes(t *testing.T) {
	b := newBed(t)
	b.Store.Put("file", "", "project", "radar", "permissions", "33188")
	wantEqual(t, "the attributes", xattrs(t, b.Mount().Path("file")), map[string]string{"user.project": "radar"})
}

func TestMetadataThatFillsTheLimitStillCommits(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "text"})
	path, stored := m.Path("file"), map[string]string{}
	wantErr(t, "one large value", unix.Setxattr(path, "user.large", make([]byte, 9000), 0), unix.ENOSPC)
	for i := 0; ; i++ {
		key, value := fmt.Sprint("user.key", i), strings.Repeat("v", 200)
		if err := unix.Setxattr(path, key, []byte(value), 0); err != nil {
			wantErr(t, "one value too many", err, unix.ENOSPC)
			break
		}
		stored[key] = value
	}
	m.Sh(`echo more >>file; chmod 600 file; touch -d @5 file; mv file moved`)
	m.Remount()
	wantEqual(t, "the attributes", xattrs(t, m.Path("moved")), stored)
	m.Store.WantBlobs(map[string]string{"moved": "textmore\n"})
}

func TestWhatCannotBeStoredIsRefused(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "text"})
	wantErr(t, "a hard link", os.Link(m.Path("file"), m.Path("second")), unix.EPERM)
	for _, name := range []string{"trusted.a", "security.a"} {
		wantErr(t, name, unix.Setxattr(m.Path("file"), name, []byte("v"), 0), unix.ENOTSUP)
	}
	wantEqual(t, "changes sent", m.Proxy.Counts().Total(testbed.Changes...), 0)
}

func TestInodeNumbersAreDistinctAndLast(t *testing.T) {
	m := mountWith(t, map[string]string{"foreign": "", "implicit/child": "", "renamed": ""})
	before := m.Stat("renamed").Ino
	m.Sh(`echo a >made; mkdir dir; ln -s made link; echo b >tmp; mv tmp dir/moved; mv renamed dir/; echo c >renamed; echo d >tmp; echo e >>foreign`)
	wantEqual(t, "the number after a rename", m.Stat("dir/renamed").Ino, before)

	const numbers = `find . -mindepth 1 -exec stat -c '%i %n' {} + | sort`
	first := m.Sh(numbers)
	var inodes []string
	for line := range strings.Lines(first) {
		inodes = append(inodes, strings.Fields(line)[0])
	}
	wantEqual(t, "distinct numbers", len(slices.Compact(inodes)), 10)
	m.Remount()
	wantEqual(t, "the numbers after a remount", m.Sh(numbers), first)
	wantEqual(t, "the numbers on another machine", m.Elsewhere().Mount().Sh(numbers), first)
}

func TestDfAndDuGiveUsefulFigures(t *testing.T) {
	m := mountWith(t, map[string]string{"d/a": zeros(3 * mib), "d/b": zeros(mib)}, "--cache-size-mb=64")
	var st unix.Statfs_t
	check(t, unix.Statfs(m.Dir, &st))
	if free := st.Bavail * uint64(st.Bsize); free < 1<<40 || st.Blocks < st.Bavail || st.Ffree < 1e6 || st.Namelen != 255 {
		t.Errorf("statfs gave %+v", st)
	}
	wantEqual(t, "du", m.Sh(`du -k d/a d/b`), "3072\td/a\n1024\td/b\n")
}
