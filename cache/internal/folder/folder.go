// Package folder gives access to one private directory through its descriptor,
// so that nobody who can write to a parent can redirect the files in it.
package folder

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Folder is a flat directory of files.
type Folder struct {
	root, private, name string
	strict              bool

	mu sync.RWMutex
	fd int // -1 until Make succeeds
}

// New describes root/private/name, where the last two belong to us alone. With
// strict, no symlink is followed in root either.
func New(root, private, name string, strict bool) *Folder {
	return &Folder{root: root, private: private, name: name, strict: strict, fd: -1}
}

// Path is for messages; files are never opened through it.
func (f *Folder) Path() string { return filepath.Join(f.root, f.private, f.name) }

// Make opens the directory, creating what is missing.
func (f *Folder) Make() error {
	fd, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	parts := append(strings.FieldsFunc(f.root, func(r rune) bool { return r == '/' }), f.private, f.name)
	for i, part := range parts {
		ours := i >= len(parts)-2
		next, err := enter(fd, part, ours, ours || f.strict)
		_ = unix.Close(fd)
		if err != nil {
			return fmt.Errorf("cache folder %s: %w", "/"+filepath.Join(parts[:i+1]...), err)
		}
		fd = next
	}
	f.swap(fd)
	return nil
}

func enter(parent int, name string, ours, noFollow bool) (int, error) {
	flags, mode := unix.O_PATH, uint32(0o755)
	if ours {
		flags, mode = unix.O_RDONLY, 0o700
	}
	if noFollow {
		flags |= unix.O_NOFOLLOW
	}
	made := unix.Mkdirat(parent, name, mode)
	fd, err := unix.Openat(parent, name, flags|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.ENOENT) && made != nil:
		return -1, made
	case noFollow && (errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)):
		return -1, errors.New("it is a file or a symlink, not a directory")
	case err != nil || !ours:
		return fd, err
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err == nil && int(st.Uid) != os.Geteuid() {
		err = fmt.Errorf("it belongs to another user (uid %d); remove it or choose another --tmp-path", st.Uid)
	}
	if err == nil && st.Mode&0o077 != 0 {
		err = unix.Fchmod(fd, st.Mode&0o700)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func (f *Folder) swap(fd int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
	}
	f.fd = fd
}

// Close releases the descriptor.
func (f *Folder) Close() { f.swap(-1) }

func (f *Folder) do(op, name string, call func(dir int) error) error {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if err := call(f.fd); err != nil {
		return &os.PathError{Op: op, Path: filepath.Join(f.Path(), name), Err: err}
	}
	return nil
}

// Open opens a file. With O_CREAT it makes the directory again if it was
// removed, as cleaners of /tmp do.
func (f *Folder) Open(name string, flags int) (File, error) {
	var fd int
	open := func(dir int) (err error) {
		fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0o600)
		return err
	}
	err := f.do("open", name, open)
	if flags&unix.O_CREAT != 0 && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EBADF)) {
		if err = f.Make(); err == nil {
			err = f.do("open", name, open)
		}
	}
	return File(fd), err
}

// With opens a file for the length of one call.
func (f *Folder) With(name string, flags int, use func(File) error) error {
	file, err := f.Open(name, flags)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := use(file); err != nil {
		return f.Failure(name, err)
	}
	return nil
}

// Failure adds a file's path to the error of a call on it.
func (f *Folder) Failure(name string, err error) error {
	return &os.PathError{Op: "access", Path: filepath.Join(f.Path(), name), Err: err}
}

// Remove deletes a file. One that cannot be deleted is found again at the next start.
func (f *Folder) Remove(name string) {
	_ = f.do("remove", name, func(dir int) error { return unix.Unlinkat(dir, name, 0) })
}

// Move renames a file into another folder, or within this one.
func (f *Folder) Move(name string, to *Folder, newName string) error {
	return f.do("rename", name, func(dir int) error {
		if to != f {
			to.mu.RLock()
			defer to.mu.RUnlock()
		}
		return unix.Renameat(dir, name, to.fd, newName)
	})
}

// Sync makes the directory's entries outlast a power loss.
func (f *Folder) Sync() error { return f.do("sync", "", unix.Fsync) }

// Space describes the file system that holds the directory.
func (f *Folder) Space() (st unix.Statfs_t, err error) {
	err = f.do("statfs", "", func(dir int) error { return unix.Fstatfs(dir, &st) })
	return st, err
}

// Names lists the directory.
func (f *Folder) Names() ([]string, error) {
	fd, err := f.Open(".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	dir := os.NewFile(uintptr(fd), f.Path())
	defer func() { _ = dir.Close() }()
	return dir.Readdirnames(-1)
}

// File is a bare descriptor. Most files are opened for one access, and os.File
// would triple the system calls.
type File int

// Close releases the descriptor.
func (f File) Close() { _ = unix.Close(int(f)) }

// Fill reads exactly len(p) bytes at off.
func (f File) Fill(p []byte, off int64) error { return whole(unix.Pread, f, p, off) }

// Neighbourhood is the size up to which a read costs no more than the smallest one,
// on a cloud disk that limits both requests and bytes per second.
const Neighbourhood = 32 << 10

// FillNear is Fill for one of many small, scattered reads. It has the kernel cache
// all of p's Neighbourhood in one request, where later reads may find their bytes.
func (f File) FillNear(p []byte, off int64) error {
	start, end := off/Neighbourhood*Neighbourhood, (off+int64(len(p))+Neighbourhood-1)/Neighbourhood*Neighbourhood
	_ = unix.Fadvise(int(f), start, end-start, unix.FADV_WILLNEED) // a failure only costs time
	return f.Fill(p, off)
}

// Put writes all of p at off.
func (f File) Put(p []byte, off int64) error { return whole(unix.Pwrite, f, p, off) }

// Stat returns the file's length and when it was last written.
func (f File) Stat() (length int64, modified time.Time, err error) {
	var st unix.Stat_t
	err = unix.Fstat(int(f), &st)
	return st.Size, time.Unix(st.Mtim.Unix()), err
}

// Sync makes the file's bytes outlast a power loss.
func (f File) Sync() error { return unix.Fdatasync(int(f)) }

func whole(call func(int, []byte, int64) (int, error), f File, p []byte, off int64) error {
	for len(p) > 0 {
		n, err := call(int(f), p, off)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case n == 0:
			return io.ErrUnexpectedEOF
		}
		p, off = p[n:], off+int64(n)
	}
	return nil
}
