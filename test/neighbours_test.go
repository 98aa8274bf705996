package test

// How files being written share the disk with the cache, and with other mounts.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"blobfused/internal/testbed"
)

// writeLikeZip writes members as the zip tool does: it goes back to each one's
// header once it knows the checksum. It returns what the file should hold.
func writeLikeZip(f *File, members, size int) string {
	var whole strings.Builder
	for i := range members {
		start, data := whole.Len(), noise(byte(i), size)
		f.Write("........" + data)
		f.WriteAt(int64(start), "checksum")
		whole.WriteString("checksum" + data)
	}
	return whole.String()
}

func TestArchiveWithMembersLargerThanTheCacheIsSaved(t *testing.T) {
	member := sized(10*mib, 80*mib)
	m := mountEmpty(t, sized("--cache-size-mb=8", "--cache-size-mb=64"))
	f := m.Create("archive")
	data := writeLikeZip(f, 2, member)
	f.Close()
	m.Store.WantBlob("archive", data)
	eventually(t, patience, "the cache to be within its limit again", func() bool {
		c := m.Supervisor.Status().Caches[0]
		return c.UsedBytes <= c.LimitBytes
	})
}

func TestArchiveOfSmallMembersIsUploadedAboutOnce(t *testing.T) {
	m := mountEmpty(t, sized("--cache-size-mb=8", "--cache-size-mb=10240")) // blocks of 1 MiB, or of 8
	f := m.Create("archive")
	data := writeLikeZip(f, 32, sized(5*mib/8, 5*mib))
	f.Close()
	m.Store.WantBlob("archive", data)
	wantAtMost(t, "bytes uploaded", m.Proxy.Counts().Up, int64(len(data))*13/10)
}

// writeSparse writes parts of blocks, which cannot be uploaded, until a write fails or it has used so many bytes.
func writeSparse(f *File, bytes int) (err error) {
	const part = 48 * kib
	for i := 0; i < bytes/part && err == nil; i++ {
		_, err = f.Raw.WriteAt(make([]byte, part), int64(i)*64*kib)
	}
	return err
}

func TestEachLimitOnOpenFilesIsNamedWhenItRefuses(t *testing.T) {
	for _, c := range []struct{ settings, flag, named string }{
		{"", "--hard-limit", "--cache-size-mb is used up"},
		{"cache-size-mb: 4", "--hard-limit=false", "take it out of the settings file"},
		{"cache-total-mb: 4", "--hard-limit=false", "cache-total-mb is used up"},
	} {
		b := newBed(t)
		b.Supervisor.Configure(c.settings + "\n")
		m := b.Mount("--cache-size-mb=4", c.flag)
		wantErr(t, "writing beyond the limit", writeSparse(m.Create("sparse"), 6*mib), syscall.ENOSPC)
		m.Supervisor.WantLogged(c.named)
		m.Supervisor.WantLogged("name=sparse")
	}
}

func TestTotalBoundsTheCachesOfAllContainers(t *testing.T) {
	disk, first, data := smallDisk(t, "size=100m"), newBed(t), noise(1, 12*mib)
	first.Supervisor.Configure("cache-total-mb: 16\n")
	peak := watchDisk(disk)
	for _, b := range []*Bed{first, first.OtherContainer()} {
		b.Store.Put("old", data)
		m := b.Mount("--tmp-path=" + disk)
		m.WantFile("old", data)
		m.Write("new", data)
		b.Store.WantBlob("new", data)
	}
	wantAtMost(t, "the most on disk", peak(), 17*mib)
}

func TestOpenFileThatFillsTheDiskGivesWayToAnotherContainer(t *testing.T) {
	disk := smallDisk(t, "size=24m")
	m, large := mountEmpty(t, "--tmp-path="+disk), noise(1, 30*mib)
	f := m.Create("large")
	f.Write(large)
	other, data := m.OtherContainer().Mount("--tmp-path="+disk), noise(2, 10*mib)
	other.Write("file", data)
	other.Store.WantBlob("file", data)
	f.Close()
	m.Store.WantBlob("large", large)
}

func TestSparseFileThatFillsTheCacheLeavesRoomForAnotherMount(t *testing.T) {
	// Under a hard limit the sparse file gets nearly all that one mount may have.
	for flag, sparse := range map[string]int{"--hard-limit=false": 20 * mib, "--hard-limit": 13*mib + 512*kib} {
		b, data := newBed(t), noise(1, 20*mib)
		b.Store.PutAll(map[string]string{"a/file": "", "b/file": ""})
		first, second := b.Mount("--subdirectory=a", "--cache-size-mb=16", flag), b.Mount("--subdirectory=b")
		check(t, writeSparse(first.Create("sparse"), sparse))
		second.Write("file", data)
		b.Store.WantBlob("b/file", data)
	}
}

func TestStalledUploadsHoldUpNoOtherMountOfTheContainer(t *testing.T) {
	for _, flag := range []string{"--hard-limit=false", "--hard-limit"} {
		b, data := newBed(t), noise(1, 20*mib)
		first, second := b.Mount("--cache-size-mb=16", flag), b.Mount()
		gate := holdAt(first, testbed.Rule{Kinds: []testbed.Kind{testbed.PutBlock}, Name: "stalled"}, false)
		stalled := shell(first.Dir, `exec dd if=/dev/zero of=stalled bs=1M count=24 status=none`).Start(t)
		awaitGate(t, gate)
		eventually(t, patience, "the cache to fill", func() bool { return b.Supervisor.Status().Caches[0].UsedBytes > 13*mib })
		second.Write("file", data)
		b.Store.WantBlob("file", data)
		wantEqual(t, "the stalled writer has ended", stalled.Exited(), false)
		gate.Open()
		wantEqual(t, "the stalled writer's exit status", stalled.Wait(patience).Code, 0)
	}
}

func TestVolumeLeavesItsNodeEnoughFreeDisk(t *testing.T) {
	const size, minFree, slack = 40 * mib, 8 * mib, mib // kubelet evicts pods below 6 MiB
	disk, b, data := smallDisk(t, fmt.Sprint("size=", size)), newBed(t), noise(1, 50*mib)
	b.Store.Put("large", data)
	b.Supervisor.Configure("cache-root: " + disk + "\n")
	b.Supervisor.Start()
	driver, m := installFlexDriver(t, b.Supervisor), &Mount{Bed: b, Dir: tempDir(t)}
	driver.wantSuccess(driver.start("mount", m.Dir, flexVolume(b, nil)))
	peak := watchDisk(disk)
	m.WantFile("large", data)
	m.Write("new", data[:20*mib])
	wantAtMost(t, "the most on disk", peak(), size-minFree+slack)

	// Another program takes what is free, and the idle volume gives way.
	_, free := diskSpace(disk)
	if free > size/2 {
		t.Fatalf("the cache leaves %d bytes free, too many for this test", free)
	}
	check(t, os.WriteFile(filepath.Join(disk, "other"), make([]byte, free-mib), 0o644))
	eventually(t, patience, "the cache to give way", func() bool {
		_, free := diskSpace(disk)
		return free >= minFree-slack
	})
	driver.wantSuccess(driver.start("unmount", m.Dir))
}
