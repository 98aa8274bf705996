package fs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// fakeKernel turns system calls into FUSE requests in the order that Linux does.
// It caches nothing, and its callers have the pid 0, as from another pid namespace.
type fakeKernel struct {
	*machine
	mount   *Mount
	options Options
	table   string // the inode table's file

	unique  atomic.Uint64
	running sync.WaitGroup // handlers
	// cutOff, if set, is closed when the worker is to die. The request that is then
	// running is sent again to a new worker.
	cutOff   chan struct{}
	replayed chan struct{} // closed once that request is answered

	pushed sync.Map // by node, the size that the mount has pushed and no open has taken
	// dirtyPage, if set, sends a page that a mapping has changed, as the kernel does before it drops one.
	dirtyPage atomic.Pointer[func()]

	mu      sync.Mutex
	dropped []string // the names that the mount has invalidated
}

func newFakeKernel(m *machine, table string, o Options) *fakeKernel {
	k := &fakeKernel{machine: m, table: table, options: o, replayed: make(chan struct{})}
	close(k.replayed)
	return k
}

// connection is the fake kernel as one worker sees it.
type connection struct {
	*fakeKernel
	replayed <-chan struct{}
}

func (c connection) Replayed() <-chan struct{} { return c.replayed }

func (k *fakeKernel) InvalidateAttr(uint64) error { return nil }
func (k *fakeKernel) Prune([]uint64) error        { return nil }

func (k *fakeKernel) InvalidatePages(uint64, int64, int64) error {
	if send := k.dirtyPage.Swap(nil); send != nil {
		(*send)()
	}
	return nil
}

func (k *fakeKernel) Extend(node uint64, size int64, _ byte) error {
	k.pushed.Store(node, uint64(size))
	return nil
}

func (k *fakeKernel) InvalidateEntry(_ uint64, name string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.dropped = append(k.dropped, name)
	return nil
}

func (k *fakeKernel) wasTold(name string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Contains(k.dropped, name)
}

// send runs one request about a node.
func (k *fakeKernel) send(node uint64, request func(fuse.RawFileSystem, fuse.InHeader) fuse.Status) error {
	header := fuse.InHeader{Unique: k.unique.Add(2), NodeId: node}
	for {
		reply, handlers, in := make(chan fuse.Status, 1), k.mount.FileSystem(), header
		k.running.Go(func() { reply <- request(handlers, in) })
		select {
		case status := <-reply:
			if status.Ok() {
				return nil
			}
			return syscall.Errno(status)
		case <-k.cutOff:
			k.cutOff = nil
			k.replayed = make(chan struct{})
			defer close(k.replayed)
			k.replaceWorker(k)
			header.Unique |= replayedBit
		}
	}
}

// retried repeats a call that got ESTALE once, as the kernel does for calls by path.
func retried(call func() error) error {
	if err := call(); !errors.Is(err, syscall.ESTALE) {
		return err
	}
	return call()
}

// walk looks up each segment of a path.
func (k *fakeKernel) walk(name string) (out fuse.EntryOut, err error) {
	out.NodeId = fuse.FUSE_ROOT_ID
	for segment := range strings.SplitSeq(name, "/") {
		if segment == "." {
			continue
		}
		err = k.send(out.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			out = fuse.EntryOut{}
			return fs.Lookup(nil, &h, segment, &out)
		})
		if err == nil && out.NodeId == 0 {
			err = syscall.ENOENT
		}
		if err != nil {
			return out, err
		}
	}
	return out, nil
}

// at runs a request about what a path names.
func (k *fakeKernel) at(name string, request func(fuse.RawFileSystem, fuse.InHeader) fuse.Status) error {
	return retried(func() error {
		entry, err := k.walk(name)
		if err != nil {
			return err
		}
		return k.send(entry.NodeId, request)
	})
}

func (k *fakeKernel) stat(name string) (fuse.Attr, error) {
	var out fuse.AttrOut
	err := k.at(name, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: h}, &out)
	})
	return out.Attr, err
}

func (k *fakeKernel) setattr(name string, in fuse.SetAttrInCommon) error {
	return k.at(name, setattrRequest(in))
}

func setattrRequest(in fuse.SetAttrInCommon) func(fuse.RawFileSystem, fuse.InHeader) fuse.Status {
	return func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		request := fuse.SetAttrIn{SetAttrInCommon: in}
		request.InHeader = h
		return fs.SetAttr(nil, &request, &fuse.AttrOut{})
	}
}

func (k *fakeKernel) chmod(name string, mode uint32) error {
	return k.setattr(name, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE, Mode: mode})
}

func (k *fakeKernel) truncate(name string, size uint64) error {
	return k.setattr(name, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE, Size: size})
}

// make runs a request that makes a name, which must be missing.
func (k *fakeKernel) make(name string, request func(fs fuse.RawFileSystem, h fuse.InHeader, base string) fuse.Status) error {
	if _, err := k.walk(name); !errors.Is(err, syscall.ENOENT) {
		return cmp.Or(err, error(syscall.EEXIST))
	}
	return k.at(path.Dir(name), func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status { return request(fs, h, path.Base(name)) })
}

func (k *fakeKernel) mkdir(name string) error {
	return k.make(name, func(fs fuse.RawFileSystem, h fuse.InHeader, base string) fuse.Status {
		return fs.Mkdir(nil, &fuse.MkdirIn{InHeader: h, Mode: 0o755}, base, &fuse.EntryOut{})
	})
}

func (k *fakeKernel) symlink(target, name string) error {
	return k.make(name, func(fs fuse.RawFileSystem, h fuse.InHeader, base string) fuse.Status {
		return fs.Symlink(nil, &h, target, base, &fuse.EntryOut{})
	})
}

// remove is unlink or rmdir.
func (k *fakeKernel) remove(name string) error {
	return retried(func() error {
		entry, err := k.walk(name)
		if err != nil {
			return err
		}
		dir, _ := k.walk(path.Dir(name))
		return k.send(dir.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			if entry.IsDir() {
				return fs.Rmdir(nil, &h, path.Base(name))
			}
			return fs.Unlink(nil, &h, path.Base(name))
		})
	})
}

func (k *fakeKernel) rename(from, to string, flags uint32) error {
	return retried(func() error {
		_, err := k.walk(from)
		fromDir, _ := k.walk(path.Dir(from))
		toDir, dirErr := k.walk(path.Dir(to))
		if err = cmp.Or(err, dirErr); err != nil {
			return err
		}
		_, _ = k.walk(to) // it may be missing
		return k.send(fromDir.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			return fs.Rename(nil, &fuse.RenameIn{InHeader: h, Newdir: toDir.NodeId, Flags: flags}, path.Base(from), path.Base(to))
		})
	})
}

// list returns a directory's names, sorted and joined by spaces. plus chooses READDIRPLUS.
func (k *fakeKernel) list(name string, plus bool) string {
	k.t.Helper()
	dir, err := k.walk(name)
	noError(k.t, err)
	var handle fuse.OpenOut
	noError(k.t, k.send(dir.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.OpenDir(nil, &fuse.OpenIn{InHeader: h}, &handle)
	}))
	defer k.mount.FileSystem().ReleaseDir(&fuse.ReleaseIn{Fh: handle.Fh})
	var names []string
	for offset := uint64(0); ; {
		buf := make([]byte, 4096)
		noError(k.t, k.send(dir.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			in, out := &fuse.ReadIn{InHeader: h, Fh: handle.Fh, Offset: offset, Size: uint32(len(buf))}, fuse.NewDirEntryList(buf, offset)
			if plus {
				return fs.ReadDirPlus(nil, in, out)
			}
			return fs.ReadDir(nil, in, out)
		}))
		page, next := parseDirents(buf, plus)
		if len(page) == 0 {
			names = slices.DeleteFunc(names, func(name string) bool { return name == "." || name == ".." })
			slices.Sort(names)
			return strings.Join(names, " ")
		}
		names, offset = append(names, page...), next
	}
}

// parseDirents reads struct fuse_dirent, or fuse_direntplus, up to the first empty name.
func parseDirents(buf []byte, plus bool) (names []string, next uint64) {
	const header = 24
	skip := 0
	if plus {
		skip = int(unsafe.Sizeof(fuse.EntryOut{}))
	}
	for len(buf) >= skip+header {
		dirent := buf[skip:]
		length := int(binary.NativeEndian.Uint32(dirent[16:]))
		if length == 0 {
			break
		}
		names, next = append(names, string(dirent[header:][:length])), binary.NativeEndian.Uint64(dirent[8:])
		buf = dirent[header+(length+7)&^7:]
	}
	return names, next
}

// openFile is a descriptor.
type openFile struct {
	k            *fakeKernel
	node, handle uint64
	flags        uint32
	size         uint64 // as the kernel believes it
}

func (k *fakeKernel) tryOpen(name string, flags int) (f *openFile, err error) {
	f = &openFile{k: k, flags: uint32(flags)}
	return f, retried(func() error {
		entry, err := k.walk(name)
		switch {
		case errors.Is(err, syscall.ENOENT) && flags&os.O_CREATE != 0:
			return f.create(name)
		case err != nil:
			return err
		case flags&os.O_EXCL != 0:
			return syscall.EEXIST
		}
		f.node, f.size = entry.NodeId, entry.Size
		err = f.reopen()
		if err == nil && flags&os.O_TRUNC != 0 {
			f.size, err = 0, k.send(f.node, setattrRequest(fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE}))
		}
		return err
	})
}

// reopen sends OPEN for the descriptor's node.
func (f *openFile) reopen() error {
	var out fuse.OpenOut
	err := f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.Open(nil, &fuse.OpenIn{InHeader: h, Flags: f.flags &^ (syscall.O_CREAT | syscall.O_TRUNC)}, &out)
	})
	f.handle = out.Fh
	if size, ok := f.k.pushed.LoadAndDelete(f.node); ok {
		f.size = max(f.size, size.(uint64))
	}
	return err
}

func (f *openFile) create(name string) error {
	dir, err := f.k.walk(path.Dir(name))
	if err != nil {
		return err
	}
	var out fuse.CreateOut
	err = f.k.send(dir.NodeId, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.Create(nil, &fuse.CreateIn{InHeader: h, Flags: f.flags, Mode: 0o644}, path.Base(name), &out)
	})
	f.node, f.handle = out.NodeId, out.Fh
	return err
}

func (k *fakeKernel) open(name string, flags int) *openFile {
	k.t.Helper()
	f, err := k.tryOpen(name, flags)
	noError(k.t, err)
	return f
}

const maxRequest = 128 << 10

func (f *openFile) writeAt(text string, offset uint64) error {
	for piece := range slices.Chunk([]byte(text), maxRequest) {
		err := f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			_, status := fs.Write(nil, &fuse.WriteIn{InHeader: h, Fh: f.handle, Offset: offset, Flags: f.flags}, piece)
			return status
		})
		if err != nil {
			return err
		}
		offset += uint64(len(piece))
		f.size = max(f.size, offset)
	}
	return nil
}

// write adds text at the end.
func (f *openFile) write(text string) *openFile {
	f.k.t.Helper()
	noError(f.k.t, f.writeAt(text, f.size))
	return f
}

func (f *openFile) ReadAt(buf []byte, offset int64) (n int, err error) {
	buf = buf[:min(len(buf), maxRequest)]
	err = f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		result, status := fs.Read(nil, &fuse.ReadIn{InHeader: h, Fh: f.handle, Offset: uint64(offset), Size: uint32(len(buf))}, buf)
		if status.Ok() {
			data, _ := result.Bytes(buf)
			n = copy(buf, data)
			result.Done()
		}
		return status
	})
	if err == nil && n == 0 {
		err = io.EOF
	}
	return n, err
}

func (f *openFile) fstat() (fuse.Attr, error) {
	var out fuse.AttrOut
	err := f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: h, Flags_: fuse.FUSE_GETATTR_FH, Fh_: f.handle}, &out)
	})
	return out.Attr, err
}

func (f *openFile) readAll() (string, error) {
	var text strings.Builder
	_, err := io.CopyBuffer(&text, io.NewSectionReader(f, 0, 1<<40), make([]byte, maxRequest))
	return text.String(), err
}

func (f *openFile) wantText(want string) {
	f.k.t.Helper()
	got, err := f.readAll()
	noError(f.k.t, err)
	wantSame(f.k.t, "the file", got, want)
}

func (f *openFile) sync() error {
	return f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
		return fs.Fsync(nil, &fuse.FsyncIn{InHeader: h, Fh: f.handle})
	})
}

func (f *openFile) close() (err error) {
	if isWrite(f.flags) {
		err = f.k.send(f.node, func(fs fuse.RawFileSystem, h fuse.InHeader) fuse.Status {
			return fs.Flush(nil, &fuse.FlushIn{InHeader: h, Fh: f.handle})
		})
	}
	f.k.mount.FileSystem().Release(nil, &fuse.ReleaseIn{Fh: f.handle})
	return err
}

const (
	replacing = os.O_WRONLY | os.O_CREATE | os.O_TRUNC
	appending = os.O_WRONLY | os.O_CREATE | os.O_APPEND
	exclusive = os.O_WRONLY | os.O_CREATE | os.O_EXCL
)

// save opens a file, writes text at its end, and closes it.
func (k *fakeKernel) save(name string, flags int, text string) {
	k.t.Helper()
	noError(k.t, k.open(name, flags).write(text).close())
}

func (k *fakeKernel) wantFile(name, want string) {
	k.t.Helper()
	f := k.open(name, os.O_RDONLY)
	f.wantText(want)
	noError(k.t, f.close())
}
