package test

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

func TestModelWithDefaults(t *testing.T)  { runModels(t, 10, nil) }
func TestModelWithWriteBack(t *testing.T) { runModels(t, 20, nil, "--write-back") }
func TestModelWithNoTimeout(t *testing.T) {
	runModels(t, 30, nil, "--file-cache-timeout-in-seconds=0")
}

func TestModelWithLostReplies(t *testing.T) {
	runModels(t, 40, func(m *model) {
		if m.random.IntN(4) == 0 {
			action := oneOf(m.random, testbed.DropReply, testbed.DropReply, testbed.Reset, testbed.CutBody(100))
			m.mounts[0].Proxy.Inject(testbed.Rule{Skip: m.random.IntN(4), Times: 1, Do: action})
		}
	})
}

func TestModelWithWorkerKills(t *testing.T) {
	kill := func(m *model) {
		if m.random.IntN(40) == 0 {
			m.steps = append(m.steps, "kill the worker")
			m.mounts[0].Supervisor.KillWorker()
		}
	}
	runModels(t, 50, kill)
	runModels(t, 60, kill, "--write-back")
}

// runModels does the same random things to a mount and to a local directory,
// and compares every result. disturb, unless nil, runs before each step.
func runModels(t *testing.T, series uint64, disturb func(*model), flags ...string) {
	flags = append(flags, "--cache-size-mb=24", "--hard-limit") // small enough to evict, and for files to span blocks
	first := testrun.Seed(t)
	for i := range sized[uint64](1, 10) {
		seed := first + i
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			b := newBed(t)
			forbidLateChanges(b)
			m := &model{t: t, random: rand.New(rand.NewPCG(seed, series)), mounts: [2]*Mount{b.Mount(flags...), b.Mount(flags...)}}
			m.real.root, m.local.root = m.mounts[0].Dir, tempDir(t)
			defer func() {
				_ = errors.Join(m.real.closeAll(), m.local.closeAll()) // only a failure leaves any open
				if t.Failed() {
					t.Logf("the last steps:\n%s", strings.Join(m.steps[max(0, len(m.steps)-40):], "\n"))
				}
			}()
			for range 400 {
				if disturb != nil {
					disturb(m)
				}
				m.step()
			}
			m.settle()
			wantEqual(t, "the tree on another machine", describeTree(t, b.Elsewhere().Mount().Dir), describeTree(t, m.local.root))
		})
	}
}

type model struct {
	t           *testing.T
	random      *rand.Rand
	mounts      [2]*Mount // the first is in use
	real, local side
	steps       []string
}

// side is a directory and the files open in it.
type side struct {
	root  string
	files [3]*os.File
}

func (s *side) path(name string) string { return filepath.Join(s.root, name) }

func (s *side) closeAll() (err error) {
	for i := range s.files {
		err = errors.Join(err, s.close(i))
	}
	return err
}

func (s *side) close(slot int) error {
	f := s.files[slot]
	if s.files[slot] = nil; f == nil {
		return nil
	}
	return f.Close()
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// name is usually one that exists, or one beside or below it.
func (m *model) name() string {
	var known []string
	check(m.t, filepath.WalkDir(m.local.root, func(path string, _ fs.DirEntry, err error) error {
		known = append(known, "."+strings.TrimPrefix(path, m.local.root))
		return err
	}))
	name := oneOf(m.random, known...)
	if name != "." && m.random.IntN(3) > 0 {
		return name[2:]
	}
	if info, err := os.Lstat(m.local.path(name)); err == nil && !info.IsDir() && m.random.IntN(10) > 0 {
		name = filepath.Dir(name)
	}
	return filepath.Join(name, oneOf(m.random, "a", "a-b", "b.", "c é"))
}

// offset favours the edges of pages and blocks.
func (m *model) offset() int64 {
	return max(0, oneOf[int64](m.random, 0, 0, 0, 100, 4096, 4096, 70_000, 300*kib, 2*mib, 4*mib)+m.random.Int64N(7)-3)
}

// otherSize avoids a truncation to the same size, which moves no mtime on a mount.
func otherSize(size int64, stat func() (fs.FileInfo, error)) int64 {
	if info, err := stat(); err == nil && info.Size() == size {
		return size + 1
	}
	return size
}

func (m *model) data() []byte {
	return []byte(noise(byte(m.random.Uint32()), oneOf(m.random, 1, 10, 10, 5000, 5000, 5000, 300*kib, 2*mib+1)))
}

// both does one operation on each side.
func (m *model) both(what string, op func(*side) (any, error)) {
	m.t.Helper()
	outcome := func(s *side) string {
		result, err := op(s)
		var errno syscall.Errno
		if errors.As(err, &errno) {
			return errno.Error()
		}
		return fmt.Sprint(result, " ", err)
	}
	want := outcome(&m.local)
	m.steps = append(m.steps, what+": "+want)
	wantEqual(m.t, what, outcome(&m.real), want)
}

func (m *model) step() {
	switch n := m.random.IntN(100); {
	case n < 40:
		m.stepOnOpenFile()
	case n < 94:
		m.stepOnName()
	case n < 96:
		m.steps = append(m.steps, "compare the trees")
		wantEqual(m.t, "the tree", describeTree(m.t, m.real.root), describeTree(m.t, m.local.root))
	case n < 98:
		m.settle()
		m.steps = append(m.steps, "change to the other mount")
		m.mounts[0], m.mounts[1] = m.mounts[1], m.mounts[0]
		m.real.root = m.mounts[0].Dir
	default:
		m.settle()
		m.writeFromOutside()
		m.steps = append(m.steps, "remount")
		m.mounts[0].Remount()
		m.mounts[1].Remount()
	}
}

func (m *model) stepOnOpenFile() {
	slot, off, data := m.random.IntN(len(m.local.files)), m.offset(), m.data()
	on := func(what string, op func(*os.File) (any, error)) {
		m.t.Helper()
		m.both(fmt.Sprintf("file %d: %s", slot, what), func(s *side) (any, error) { return op(s.files[slot]) })
	}
	switch n := m.random.IntN(20); {
	case m.local.files[slot] == nil:
		name := m.name()
		flags := os.O_RDWR | oneOf(m.random, 0, os.O_APPEND, os.O_TRUNC, os.O_CREATE, os.O_CREATE, os.O_CREATE|os.O_TRUNC, os.O_CREATE|os.O_EXCL)
		m.both(fmt.Sprintf("file %d: open %q with %#x", slot, name, flags), func(s *side) (_ any, err error) {
			s.files[slot], err = os.OpenFile(s.path(name), flags, 0o644)
			return nil, err
		})
	case n < 1:
		mode := oneOf[uint32](m.random, 0, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE)
		on(fmt.Sprintf("fallocate %d at %d with %d", len(data), off, mode), func(f *os.File) (any, error) {
			// Whether it moves mtime differs between local file systems too.
			return nil, errors.Join(unix.Fallocate(int(f.Fd()), mode, off, int64(len(data))), unix.Futimes(int(f.Fd()), nil))
		})
	case n < 8:
		on(fmt.Sprintf("write %d at %d", len(data), off), func(f *os.File) (any, error) { return unix.Pwrite(int(f.Fd()), data, off) })
	case n < 12:
		on(fmt.Sprintf("read %d at %d", len(data), off), func(f *os.File) (any, error) {
			got, err := io.ReadAll(io.NewSectionReader(f, off, int64(len(data))))
			return digest(got), err
		})
	case n < 14:
		off = otherSize(off, m.local.files[slot].Stat)
		on(fmt.Sprint("truncate to ", off), func(f *os.File) (any, error) { return nil, f.Truncate(off) })
	case n < 16:
		on("fsync", func(f *os.File) (any, error) { return nil, f.Sync() })
	case n < 17:
		on("fstat", func(f *os.File) (any, error) {
			var st unix.Stat_t
			err := unix.Fstat(int(f.Fd()), &st)
			return fmt.Sprint(st.Size, st.Mode, st.Nlink), err
		})
	default:
		m.both(fmt.Sprintf("file %d: close", slot), func(s *side) (any, error) { return nil, s.close(slot) })
	}
}

func (m *model) stepOnName() {
	name, other, off, data := m.name(), m.name(), m.offset(), m.data()
	on := func(what string, op func(path string) error) {
		m.t.Helper()
		m.both(fmt.Sprintf("%q: %s", name, what), func(s *side) (any, error) { return nil, op(s.path(name)) })
	}
	switch n := m.random.IntN(27); {
	case n < 4:
		on(fmt.Sprint("write whole, ", len(data)), func(path string) error { return os.WriteFile(path, data, 0o644) })
	case n < 8:
		on("mkdir", func(path string) error { return unix.Mkdir(path, 0o755) })
	case n < 14:
		flags := oneOf[uint](m.random, 0, 0, 0, unix.RENAME_NOREPLACE)
		m.both(fmt.Sprintf("%q: rename to %q with %d", name, other, flags), func(s *side) (any, error) {
			return nil, unix.Renameat2(unix.AT_FDCWD, s.path(name), unix.AT_FDCWD, s.path(other), flags)
		})
	case n < 17:
		on("unlink", unix.Unlink)
	case n < 19:
		on("rmdir", unix.Rmdir)
	case n < 20:
		on("symlink to "+other, func(path string) error { return unix.Symlink(other, path) })
	case n < 21:
		off = otherSize(off, func() (fs.FileInfo, error) { return os.Stat(m.local.path(name)) })
		on(fmt.Sprint("truncate to ", off), func(path string) error { return unix.Truncate(path, off) })
	case n < 22:
		mode := 0o700 | m.random.Uint32N(0o100)
		on(fmt.Sprintf("chmod %o", mode), func(path string) error { return unix.Chmod(path, mode) })
	case n < 23:
		when := time.Unix(m.random.Int64N(longAgo), m.random.Int64N(1e9))
		on("set the times", func(path string) error { return os.Chtimes(path, when, when) })
	case n < 24:
		key := oneOf(m.random, "user.k", "user.K.x")
		on("set "+key, func(path string) error { return unix.Setxattr(path, key, data[:min(len(data), 10)], 0) })
	default:
		m.both(fmt.Sprintf("%q: describe", name), func(s *side) (any, error) { return describe(m.t, s.path(name)) })
	}
}

// settle closes every file, waits for the uploads, and checks storage through the SDK.
func (m *model) settle() {
	m.both("close all", func(s *side) (any, error) { return nil, s.closeAll() })
	mount := m.mounts[0]
	eventually(m.t, patience, "an empty journal", func() bool { return len(mount.Supervisor.Status().Journal) == 0 })
	want := map[string]string{}
	check(m.t, filepath.WalkDir(m.local.root, func(path string, entry fs.DirEntry, err error) error {
		name := storedName(strings.TrimPrefix(path, m.local.root+"/"))
		if entry.Type().IsRegular() {
			want[name] = readOrEmpty(path)
		} else if !entry.IsDir() {
			want[name], err = os.Readlink(path)
		}
		return err
	}))
	mount.Store.WantBlobs(want)
}

func storedName(name string) string { return strings.ReplaceAll(name, "b.", "b．") }

// writeFromOutside replaces or adds a file as another tool would, in odd blocks or none.
func (m *model) writeFromOutside() {
	name, data, store := oneOf(m.random, "a", "b.", "outside"), m.data(), m.mounts[0].Store
	if info, err := os.Lstat(m.local.path(name)); err == nil && info.IsDir() {
		return
	}
	m.steps = append(m.steps, fmt.Sprintf("%q: %d bytes from outside", name, len(data)))
	check(m.t, os.RemoveAll(m.local.path(name)))
	check(m.t, os.WriteFile(m.local.path(name), data, 0o644))
	store.Put(storedName(name), string(data))
	if m.random.IntN(2) == 0 {
		// Azure's Put Blob drops the blocks of an abandoned upload. Azurite's keeps them,
		// and then refuses IDs of another length, so an empty block list drops them.
		check(m.t, store.Raw.PutBlocks(m.t.Context(), storedName(name), nil, 9))
		check(m.t, store.Raw.PutBlocks(m.t.Context(), storedName(name), data, 9, 3, 700*kib))
	}
	_, err := store.Raw.Client.NewBlobClient(storedName(name)).SetMetadata(m.t.Context(), map[string]*string{"permissions": new("33188")}, nil)
	check(m.t, err)
}

// longAgo, in Unix seconds, parts the times that were set from those that a clock gave.
const longAgo = 1e9

func digest(data []byte) string {
	return fmt.Sprintf("%d bytes, sum %x", len(data), crc32.ChecksumIEEE(data))
}

// describe leaves out what docs/semantics.md lets differ: a directory's size,
// link count and times.
func describe(t testing.TB, path string) (string, error) {
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return "", err
	}
	about := fmt.Sprintf("%o %q ", st.Mode, xattrs(t, path))
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		entries, err := os.ReadDir(path)
		return about + fmt.Sprint(entries), err
	case unix.S_IFLNK:
		target, err := os.Readlink(path)
		return about + target, err
	}
	if st.Mtim.Sec < longAgo {
		about += fmt.Sprint("mtime ", st.Mtim, " ")
	}
	data, err := os.ReadFile(path)
	return about + fmt.Sprint("size ", st.Size, ", ", digest(data)), err
}

func describeTree(t testing.TB, root string) (lines []string) {
	t.Helper()
	check(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		about, err := describe(t, path)
		lines = append(lines, path[len(root):]+": "+about)
		return err
	}))
	return lines
}
