package test

import (
	"maps"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"

	"blobfused/internal/testrun"
)

func TestPosix(t *testing.T) { runPosixSuite(t) }

func TestPosixWithTheWriteCache(t *testing.T) { runPosixSuite(t, "--exclusive") }

func runPosixSuite(t *testing.T, flags ...string) {
	suite := maps.Clone(posixtest.All)
	// Two need hard links, and one more metadata than a blob may have. Their
	// refusals are tested with the attributes.
	for _, name := range []string{"Link", "LinkUnlinkRename", "XAttrLarge"} {
		delete(suite, name)
	}
	// This one wants a process's fcntl lock to block that same process, which
	// POSIX rules out, and it fails on a local disk too.
	delete(suite, "FcntlFlockLocksFile")
	if !long { // it sends 10,000 requests, one after another
		delete(suite, "OpenSymlinkRace")
	}
	m := mountEmpty(t, flags...)
	for _, name := range slices.Sorted(maps.Keys(suite)) {
		m.Mkdir(name)
		var skipped bool
		t.Run(name, func(t *testing.T) {
			defer func() { skipped = t.Skipped() }()
			suite[name](t, m.Path(name))
		})
		if skipped {
			t.Errorf("%s found a feature missing", name)
		}
	}
}

func TestFioVerifiesItsWrites(t *testing.T) {
	testrun.Slow(t)
	m := mountEmpty(t, "--cache-size-mb=256")
	other := m.Elsewhere().Mount()
	for name, job := range map[string]string{
		"random":    "--ioengine=psync --rw=randwrite --bsrange=1k-256k --bs_unaligned",
		"synced":    "--ioengine=psync --rw=randwrite --bs=128k --fsync=40",
		"direct":    "--ioengine=libaio --iodepth=8 --direct=1 --rw=randwrite --bs=64k",
		"mapped":    "--ioengine=mmap --rw=randwrite --bs=16k",
		"backwards": "--ioengine=psync --rw=write:-128k --bs=64k",
	} {
		const fio = `fio --name="$1" --size="$2" --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randseed=7 $3`
		size := sized("12m", "200m")
		m.Sh(fio, name, size, job+" --end_fsync=1")
		other.Remount()
		other.Sh(fio, name, size, job+" --verify_only")
		m.Store.WantBlob(name+".0.0", m.Read(name+".0.0"))
	}
}
