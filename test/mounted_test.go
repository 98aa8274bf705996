package test

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"blobfused/internal/control"
)

// Mount is a mounted folder. Its methods take names relative to it, and fail the
// test on an error; to see an error, call package os with Path.
type Mount struct {
	*Bed
	Dir string

	env, flags []string
}

// Path is the absolute path of a name.
func (m *Mount) Path(name string) string { return filepath.Join(m.Dir, name) }

// Unmount runs `blobfused unmount`.
func (m *Mount) Unmount() {
	m.t.Helper()
	m.Supervisor.Must("unmount", m.Dir)
	if isMounted(m.Dir) {
		m.t.Fatalf("%s is still mounted", m.Dir)
	}
}

// Remount unmounts, and mounts again in the same place and way.
func (m *Mount) Remount() {
	m.t.Helper()
	m.Unmount()
	m.MountAt(m.Dir, m.env, m.flags...)
}

// Status is this mount's part of the supervisor's status.
func (m *Mount) Status() control.MountStatus {
	m.t.Helper()
	mounts := m.Supervisor.Status().Mounts
	i := slices.IndexFunc(mounts, func(s control.MountStatus) bool { return s.Path == m.Dir })
	if i < 0 {
		m.t.Fatalf("status has no mount at %s: %+v", m.Dir, mounts)
	}
	return mounts[i]
}

// Sh runs a bash script in the mount, and returns its output. args are $1 and on.
func (m *Mount) Sh(script string, args ...string) string {
	m.t.Helper()
	return shell(m.Dir, script, args...).Must(m.t)
}

// Write creates or replaces a file.
func (m *Mount) Write(name, text string) {
	m.t.Helper()
	check(m.t, os.WriteFile(m.Path(name), []byte(text), 0o644))
}

// Read returns a file's contents.
func (m *Mount) Read(name string) string {
	m.t.Helper()
	data, err := os.ReadFile(m.Path(name))
	check(m.t, err)
	return string(data)
}

// WantFile checks a file's contents.
func (m *Mount) WantFile(name, want string) {
	m.t.Helper()
	wantText(m.t, "file "+name, m.Read(name), want)
}

// WantNoFile checks that a name does not exist.
func (m *Mount) WantNoFile(name string) {
	m.t.Helper()
	_, err := os.Lstat(m.Path(name))
	wantErr(m.t, "lstat "+name, err, syscall.ENOENT)
}

// List returns a directory's names in byte order, with "/" after each directory's.
func (m *Mount) List(dir string) []string {
	m.t.Helper()
	entries, err := os.ReadDir(m.Path(dir))
	check(m.t, err)
	var names []string
	for _, e := range entries {
		if e.IsDir() {
			names = append(names, e.Name()+"/")
		} else {
			names = append(names, e.Name())
		}
	}
	return names
}

// WantList checks what List returns.
func (m *Mount) WantList(dir string, want ...string) {
	m.t.Helper()
	wantEqual(m.t, "the listing of "+dir, m.List(dir), want)
}

// Stat is lstat.
func (m *Mount) Stat(name string) (st syscall.Stat_t) {
	m.t.Helper()
	check(m.t, syscall.Lstat(m.Path(name), &st))
	return st
}

// Mkdir makes a directory and its parents.
func (m *Mount) Mkdir(name string) {
	m.t.Helper()
	check(m.t, os.MkdirAll(m.Path(name), 0o755))
}

// Rename is rename(2), which unlike os.Rename may replace a directory.
func (m *Mount) Rename(from, to string) {
	m.t.Helper()
	if err := syscall.Rename(m.Path(from), m.Path(to)); err != nil {
		m.t.Fatalf("rename %s to %s: %v", from, to, err)
	}
}

// Remove removes a file or an empty directory.
func (m *Mount) Remove(name string) {
	m.t.Helper()
	check(m.t, os.Remove(m.Path(name)))
}

// File is an open file whose methods fail the test on an error; Raw's do not.
type File struct {
	Raw *os.File

	t testing.TB
}

// Create opens a new or truncated file for reading and writing.
func (m *Mount) Create(name string) *File {
	m.t.Helper()
	return m.Open(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC)
}

// Open opens a file, until the end of the test at the latest.
func (m *Mount) Open(name string, flags int) *File {
	m.t.Helper()
	f, err := os.OpenFile(m.Path(name), flags, 0o644)
	check(m.t, err)
	m.t.Cleanup(func() {
		m.Proxy.Heal() // or the close could wait for storage
		_ = f.Close()
	})
	return &File{Raw: f, t: m.t}
}

// FD is the descriptor.
func (f *File) FD() int { return int(f.Raw.Fd()) }

// Write writes at the file's position.
func (f *File) Write(text string) {
	f.t.Helper()
	_, err := f.Raw.WriteString(text)
	check(f.t, err)
}

// WriteAt writes at an offset.
func (f *File) WriteAt(off int64, text string) {
	f.t.Helper()
	_, err := f.Raw.WriteAt([]byte(text), off)
	check(f.t, err)
}

// ReadAt returns n bytes from an offset, or fewer at the end of the file.
func (f *File) ReadAt(off, n int64) string {
	f.t.Helper()
	data, err := io.ReadAll(io.NewSectionReader(f.Raw, off, n))
	check(f.t, err)
	return string(data)
}

// ReadAll returns the whole file.
func (f *File) ReadAll() string {
	f.t.Helper()
	return f.ReadAt(0, 1<<62)
}

// Truncate is ftruncate.
func (f *File) Truncate(size int64) {
	f.t.Helper()
	check(f.t, f.Raw.Truncate(size))
}

// Sync is fsync.
func (f *File) Sync() {
	f.t.Helper()
	check(f.t, f.Raw.Sync())
}

// Close closes the file, which must succeed.
func (f *File) Close() {
	f.t.Helper()
	check(f.t, f.Raw.Close())
}
