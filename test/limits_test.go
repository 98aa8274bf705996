package test

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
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

type usage struct{ bytes, files int64 }

// diskUsage adds up the files below dir, which may come and go meanwhile.
func diskUsage(t testing.TB, dir string) (u usage) {
	t.Helper()
	check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil && st.Mode&syscall.S_IFMT == syscall.S_IFREG {
			u.bytes += st.Blocks * 512
			u.files++
		}
		return nil
	}))
	return u
}

// smallDisk mounts a tmpfs with the given options.
func smallDisk(t testing.TB, options string) string {
	t.Helper()
	needRoot(t)
	dir := tempDir(t)
	check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, options+",mode=755"))
	return dir
}

func diskSpace(dir string) (used, free int64) {
	var st unix.Statfs_t
	_ = unix.Statfs(dir, &st) // all zeros fail the callers' checks
	return int64(st.Blocks-st.Bfree) * st.Bsize, int64(st.Bavail) * st.Bsize
}

// watchDisk returns a function that gives the most that a disk has held since.
func watchDisk(dir string) (peak func() int64) {
	result := make(chan int64)
	go func() {
		for most := int64(0); ; {
			used, _ := diskSpace(dir)
			most = max(most, used)
			select {
			case result <- most:
				return
			case <-time.After(2 * time.Millisecond):
			}
		}
	}()
	return func() int64 { return <-result }
}

func writeNoise(m *Mount, name string, size int64) {
	m.t.Helper()
	f := m.Create(name)
	_, err := io.CopyBuffer(struct{ io.Writer }{f.Raw}, noiseStream(1, size), make([]byte, mib))
	check(m.t, err)
	f.Close()
}

func wantNoise(m *Mount, name string, size int64) {
	m.t.Helper()
	f := m.Open(name, os.O_RDONLY)
	wantSameStream(m.t, name, f.Raw, noiseStream(1, size))
	f.Close()
}

func wantMemory(t testing.TB, s *Supervisor, limit int64) {
	t.Helper()
	peak := s.Memory("VmHWM")
	t.Logf("peak memory of keeper and worker: %d MiB", peak/mib)
	wantAtMost(t, "peak memory", peak, limit)
}

func TestRealTreeAndLargeFileRoundTrip(t *testing.T) {
	testrun.Slow(t)
	size := sized[int64](256*mib, gib)
	goroot := Command{Args: []string{"go", "env", "GOROOT"}}.Must(t)
	tree := filepath.Join(strings.TrimSpace(goroot), "src", "net")
	m := newPlainBed(t).Mount()
	m.Sh(`cp -r "$1" net`, tree)
	writeNoise(m, "large", size)

	other := m.Elsewhere().Mount()
	other.Sh(`diff -r "$1" net`, tree)
	wantNoise(other, "large", size)
	wantMemory(t, m.Supervisor, 300*mib)
	wantMemory(t, other.Supervisor, 300*mib)
}

func TestFileLargerThanTheCacheAndItsDisk(t *testing.T) {
	testrun.Slow(t)
	size := sized[int64](400*mib, 4000*mib)
	disk := smallDisk(t, "size=80m")
	m := newPlainBed(t).Mount("--tmp-path="+disk, "--cache-size-mb=64", "--hard-limit")
	peak := watchDisk(disk)
	writeNoise(m, "large", size)
	wantEqual(t, "the stored size", m.Store.Stat("large").Size, size)
	m.Remount()
	wantNoise(m, "large", size)
	wantAtMost(t, "the most on disk", peak(), 65*mib)
	wantMemory(t, m.Supervisor, 300*mib)
	counts := m.Proxy.Counts()
	t.Logf("%d MiB up, %d MiB down, requests %v", counts.Up/mib, counts.Down/mib, counts.Requests)
	wantAtMost(t, "bytes uploaded", counts.Up, size+size/10)
	wantAtMost(t, "bytes downloaded", counts.Down, size+size/4)
}

func TestWritersSlowDownBeforeTheyFail(t *testing.T) {
	disk, source := smallDisk(t, "size=64m"), filepath.Join(tempDir(t), "source")
	data := noise(1, 12*mib)
	check(t, os.WriteFile(source, []byte(data), 0o644))
	m := mountEmpty(t, "--tmp-path="+disk, "--cache-size-mb=8", "--hard-limit")
	m.Proxy.SetLink(testbed.Link{Latency: 100 * time.Millisecond})
	peak := watchDisk(disk)
	m.Sh(`printf 'of=%s\n' a b c d | xargs -n1 -P4 dd if="$1" bs=128K status=none`, source)
	wantAtMost(t, "the most on disk", peak(), 9*mib)
	m.Store.WantBlobs(map[string]string{"a": data, "b": data, "c": data, "d": data})
}

func TestFullDiskNeverReplacesAGoodBlob(t *testing.T) {
	disk := smallDisk(t, "size=32m")
	m := mountWith(t, map[string]string{"file": "good"}, "--tmp-path="+disk)
	data := noise(1, 20*mib)
	f := m.Create("file")
	f.Write(data[:mib])
	filler := filepath.Join(disk, "filler")
	wantErr(t, "filling the disk", os.WriteFile(filler, make([]byte, 32*mib), 0o644), syscall.ENOSPC)

	_, err := f.Raw.WriteString(data[mib:])
	wantErr(t, "write", err, syscall.ENOSPC)
	// Like many programs, this one carries on regardless once there is room.
	check(t, os.Remove(filler))
	_, _ = f.Raw.WriteString("the end")
	wantErr(t, "close", f.Raw.Close(), syscall.ENOSPC)
	m.WantFile("file", "good")
	m.Remount()
	m.Store.WantBlob("file", "good")
	m.Write("file", data)
	m.Store.WantBlob("file", data)
}

func TestReadsGoOnWhenTheCacheDiskIsFull(t *testing.T) {
	disk := smallDisk(t, "size=16m")
	data := noise(1, 3*mib)
	m := mountWith(t, map[string]string{"file": data}, "--tmp-path="+disk)
	wantErr(t, "filling the disk", os.WriteFile(filepath.Join(disk, "filler"), make([]byte, 17*mib), 0o644), syscall.ENOSPC)
	m.WantFile("file", data)
}

func TestKeptBytesCountAgainstTheLimit(t *testing.T) {
	m := mountEmpty(t, "--cache-size-mb=8", "--hard-limit")
	data := noise(1, 700*kib)
	var err error
	for i := 0; i < 20 && !errors.Is(err, syscall.ENOSPC); i++ {
		name := fmt.Sprint("file", i)
		m.WantNoFile(name)
		m.Store.Put(name, "theirs")
		err = writeAndClose(m.Path(name), os.O_CREATE|os.O_EXCL, data)
	}
	wantErr(t, "writing to a cache full of kept files", err, syscall.ENOSPC)
	status := m.Supervisor.Status()
	wantAtMost(t, "disk in use", diskUsage(t, status.Caches[0].Path).bytes, 8*mib+128*kib)
	wantKept(m.Bed, "file0", data)
	for _, entry := range status.Journal {
		m.Supervisor.Must("recover", "discard", entry.ID)
	}
	m.Write("fits", data)
	m.Store.WantBlob("fits", data)
}

func TestDraftLargerThanTheCacheFailsIfItsBlocksAreLost(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "good"}, "--cache-size-mb=8", "--hard-limit")
	f := m.Create("file")
	f.Write(noise(1, 20*mib))
	m.Service.LoseStagedBlocks()
	wantErr(t, "close", f.Raw.Close(), syscall.EIO)
	m.WantFile("file", "good")
	m.Remount()
	m.Store.WantBlob("file", "good")
}

func TestDraftLargerThanTheCacheCanPatchItsHeader(t *testing.T) {
	m := mountEmpty(t, "--cache-size-mb=8", "--hard-limit")
	data := noise(1, 20*mib)
	f := m.Create("file")
	f.Write(data)
	f.WriteAt(4, "length")
	wantErr(t, "renaming it while blocks are dropped", syscall.Rename(m.Path("file"), m.Path("moved")), syscall.EBUSY)
	f.Sync()
	f.WriteAt(3*mib, "middle")
	m.Rename("file", "moved")
	f.Close()
	m.Store.WantBlobs(map[string]string{"moved": patch(patch(data, 4, "length"), 3*mib, "middle")})
}

func TestCachesTogetherLeaveRoomOnTheirDisk(t *testing.T) {
	disk := smallDisk(t, "size=40m,nr_inodes=200")
	first := newBed(t)
	data := noise(1, 30*mib)
	for _, b := range []*Bed{first, first.OtherContainer()} {
		b.Store.Put("large", data)
		b.Store.PutAll(numbered("small/", 250))
		m := b.Mount("--tmp-path=" + disk)
		m.WantFile("large", data)
		if _, free := diskSpace(disk); free < mib {
			t.Errorf("%d bytes are free", free)
		}
		wantEqual(t, "bytes in the small files", m.Sh(`cat small/* | wc -c`), "2500\n")
		var st unix.Statfs_t
		check(t, unix.Statfs(disk, &st))
		if st.Ffree < 5 {
			t.Errorf("%d inodes are free", st.Ffree)
		}
		m.Write("new", data)
		b.Store.WantBlob("new", data)
	}
}

func TestUnmountedContainersCacheGivesUpItsRoom(t *testing.T) {
	for name, between := range map[string]func(*Bed){
		"same supervisor": func(*Bed) {},
		"next supervisor": func(b *Bed) { b.Supervisor.Kill(); b.Supervisor.Start() },
	} {
		t.Run(name, func(t *testing.T) {
			disk := smallDisk(t, "size=20m")
			old, data := noise(1, 30*mib), noise(2, 10*mib)
			idle := mountWith(t, map[string]string{"file": old}, "--tmp-path="+disk)
			idle.WantFile("file", old)
			idle.Unmount()
			if _, free := diskSpace(disk); free > 10*mib {
				t.Fatalf("the idle cache leaves %d bytes free, too many for this test", free)
			}
			between(idle.Bed)

			m := idle.OtherContainer().Mount("--tmp-path=" + disk)
			m.Write("new", data)
			m.Store.WantBlob("new", data)
			m.Remount()
			m.Proxy.Reset()
			m.WantFile("new", data)
			wantEqual(t, "downloads", m.Proxy.Counts().Total(testbed.Get), 0)
			idle.Mount("--tmp-path="+disk).WantFile("file", old)
		})
	}
}

func TestBrokenCacheFolderHarmsNoOtherContainer(t *testing.T) {
	for name, breakIt := range map[string]func(disk string) error{
		"removed": func(disk string) error { return os.RemoveAll(filepath.Join(disk, "cache")) },
		"read-only": func(disk string) error {
			return unix.Mount("", disk, "", unix.MS_REMOUNT|unix.MS_RDONLY, "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			disk := smallDisk(t, "size=64m")
			root := filepath.Join(disk, "cache")
			data := noise(1, mib)
			m := mountWith(t, map[string]string{"warm": data, "cold": data, "file": "good"}, "--tmp-path="+root)
			healthy := m.OtherContainer().Mount()
			m.WantFile("warm", data)
			m.Remount()
			eventually(t, patience, "the folder to be "+name, func() bool { return breakIt(disk) == nil })

			m.WantFile("warm", data)
			m.WantFile("cold", data)
			if err := writeAndClose(m.Path("file"), os.O_TRUNC, data); err == nil {
				m.Store.WantBlob("file", data)
			} else {
				m.Supervisor.WantLogged(root)
				m.Unmount()
				m.Store.WantBlob("file", "good")
			}
			healthy.Write("file", data)
			healthy.Store.WantBlob("file", data)
		})
	}
}

func TestUnusableCacheFolderIsRefusedByName(t *testing.T) {
	b, disk, dir := newBed(t), smallDisk(t, "size=1m"), tempDir(t)
	check(t, unix.Mount("", disk, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	b.Supervisor.Start()
	r := b.MountCommand(dir, nil, "--tmp-path="+disk).Run(t)
	if r.Code == 0 || isMounted(dir) || !strings.Contains(r.Stderr, disk) || !strings.Contains(r.Stderr, "read-only") {
		t.Fatal(r)
	}
	b.Mount().Write("file", "text")
}

func TestDraftWhoseFolderIsRemovedIsWholeOrUnpublished(t *testing.T) {
	root := tempDir(t)
	m := mountWith(t, map[string]string{"file": "good"}, "--tmp-path="+root)
	data := noise(1, 2*mib)
	f := m.Create("file")
	f.Write(data[:mib])
	shell(root, `rm -r ./*`).Must(t)
	_, err := f.Raw.WriteString(data[mib:])
	if errors.Join(err, f.Raw.Close()) != nil {
		data = "good"
	}
	m.Supervisor.Run("unmount", m.Dir)
	m.Store.WantBlob("file", data)
}

func TestDamagedCacheDataIsNeverServed(t *testing.T) {
	for name, damage := range map[string]func(f *os.File, size int64) error{
		"a changed byte": func(f *os.File, size int64) error { _, err := f.WriteAt([]byte("\x00\xff"), size/2); return err },
		"cut short":      func(f *os.File, size int64) error { return f.Truncate(size / 2) },
		"zeroed":         func(f *os.File, size int64) error { return errors.Join(f.Truncate(0), f.Truncate(size)) },
	} {
		t.Run(name, func(t *testing.T) {
			root := tempDir(t)
			blobs := map[string]string{"large": noise(1, 10*mib), "small": noise(2, 100)}
			m := mountWith(t, blobs, "--tmp-path="+root)
			blobs["written"] = noise(3, 9*mib)
			m.Write("written", blobs["written"])
			for name, data := range blobs {
				m.WantFile(name, data)
			}
			m.awaitCacheOnDisk()
			m.Supervisor.Kill()

			var damaged int64
			check(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
				if err != nil || !info.Mode().IsRegular() {
					return err
				}
				f, err := os.OpenFile(path, os.O_WRONLY, 0)
				if err != nil {
					return err
				}
				damaged += info.Size()
				return errors.Join(damage(f, info.Size()), f.Close())
			}))
			if damaged < 19*mib {
				t.Fatalf("the cache held only %d bytes", damaged)
			}
			m = m.Mount("--tmp-path=" + root)
			for name, data := range blobs {
				m.WantFile(name, data)
			}
			m.Store.WantBlobs(blobs)
		})
	}
}
