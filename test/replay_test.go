package test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

func TestTruncateByPathSurvivesAWorkerKill(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "0123456789"})
	gate := holdAt(m, testbed.Rule{Kinds: []testbed.Kind{testbed.Put}, Times: 1}, false)
	done := make(chan error, 1)
	go func() { done <- syscall.Truncate(m.Path("f"), 4) }()
	awaitGate(t, gate)
	m.Supervisor.KillWorker()
	check(t, <-done)
	m.Store.WantBlob("f", "0123")
}

func TestUnlinkedOpenFileSurvivesAWorkerKill(t *testing.T) {
	text := noise(1, 300*kib)
	m := mountWith(t, map[string]string{"f": text})
	f := m.Open("f", os.O_RDONLY)
	gate := holdAt(m, testbed.Rule{Kinds: []testbed.Kind{testbed.Delete}, Times: 1}, true)
	done := make(chan error, 1)
	go func() { done <- syscall.Unlink(m.Path("f")) }()
	awaitGate(t, gate)
	eventually(t, patience, "the delete", func() bool { return !m.Store.Has("f") })
	m.Supervisor.KillWorker()
	check(t, <-done)
	wantText(t, "the open file", f.ReadAll(), text)
}

func TestReplayedUnlinkOfAnOpenFileDeletesIt(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "text"})
	m.Open("f", os.O_RDONLY)
	gate := holdAt(m, testbed.Rule{Kinds: []testbed.Kind{testbed.Delete}, Times: 1}, false)
	done := make(chan error, 1)
	go func() { done <- syscall.Unlink(m.Path("f")) }()
	awaitGate(t, gate)
	m.Supervisor.KillWorker()
	check(t, <-done)
	m.Store.WantBlobs(nil)
}

// awaitCacheOnDisk waits for the blocks that are written behind their readers.
// Until then they die with the worker.
func (m *Mount) awaitCacheOnDisk() {
	m.Supervisor.Must("cache", "show", m.Dir) // waits for the blocks
	m.Mkdir("empty")
	m.Supervisor.Must("cache", "pin", m.Path("empty")) // commits the index
	m.Remove("empty")
}

func TestOpenFileKeepsItsCachedVersionAcrossATakeover(t *testing.T) {
	text := noise(1, 100*kib)
	m := mountWith(t, map[string]string{"f": text})
	f := m.Open("f", os.O_RDONLY|syscall.O_DIRECT)
	wantText(t, "before", f.ReadAll(), text)
	m.Store.Delete("f")
	wantText(t, "deleted", f.ReadAll(), text)
	m.awaitCacheOnDisk()
	m.Supervisor.KillWorker()
	wantText(t, "after", f.ReadAll(), text)
}

func TestLateFailureOutlivesTheWorker(t *testing.T) {
	m := mountWith(t, map[string]string{"f": "old"}, "--write-back")
	f := m.Open("f", os.O_WRONLY)
	f.Write("ours")
	m.Store.Put("f", "theirs")
	f.Close()
	awaitUploads(m)
	m.Supervisor.KillWorker()
	wantErr(t, "fsync", m.Open("f", os.O_RDONLY).Raw.Sync(), syscall.ESTALE)
	m.Store.WantBlob("f", "theirs")
	wantKept(m.Bed, "f", "ours")
}

// editThroughFaults runs random edits against a model while the worker is killed and replies are lost.
func editThroughFaults(t *testing.T, series uint64, flags ...string) {
	m := mountEmpty(t, append(flags, "--cache-size-mb=16", "--hard-limit")...)
	m.Mkdir("d")
	var changes atomic.Int32
	m.Proxy.Inject(testbed.Rule{Kinds: testbed.Changes, If: func(*testbed.Request) bool { return changes.Add(1)%7 == 0 }, Do: testbed.DropReply})
	var steps atomic.Int32
	pauses := rand.New(rand.NewPCG(testrun.Seed(t), series))
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			select {
			case <-stop:
				return
			case <-time.After(time.Duration(200+pauses.IntN(600)) * time.Millisecond):
				if steps.Load() >= 4 { // a loaded machine needs time to serve between kills
					m.Supervisor.KillWorker()
					steps.Store(0)
				}
			}
		}
	}()
	var trace []string
	quiet := sync.OnceFunc(func() { close(stop); <-stopped })
	defer func() {
		quiet()
		if t.Log(len(trace), "steps"); t.Failed() {
			t.Log(trace[max(0, len(trace)-25):])
		}
	}()
	r := rand.New(rand.NewPCG(series, testrun.Seed(t)))
	model, open, dir := map[int][]byte{}, map[int]*File{}, "d"
	name := func(i int) string { return fmt.Sprintf("%s/%d", dir, i) }
	shut := func(i int) {
		if f := open[i]; f != nil {
			f.Close()
			delete(open, i)
		}
	}
	for range sized(80, 1000) {
		steps.Add(1)
		i, j, op := r.IntN(3), r.IntN(3), r.IntN(12)
		off, size := r.IntN(2500*kib), 1+r.IntN(1<<r.IntN(21))
		trace = append(trace, fmt.Sprintf("\n%s op%d i=%d j=%d off=%d size=%d", time.Now().Format("04:05.000"), op, i, j, off, size))
		if open[i] == nil && (op < 6 || model[i] == nil) {
			open[i] = m.Open(name(i), os.O_RDWR|os.O_CREATE|syscall.O_DIRECT)
			model[i] = append([]byte{}, model[i]...)
		}
		grow := func(to int) { model[i] = append(model[i], make([]byte, max(0, to-len(model[i])))...) }
		switch op {
		case 0, 1, 2:
			text := noise(byte(off), size)
			open[i].WriteAt(int64(off), text)
			grow(off + size)
			copy(model[i][off:], text)
		case 3:
			open[i].Truncate(int64(off))
			grow(off)
			model[i] = model[i][:off]
		case 4:
			open[i].Sync()
			m.Store.WantBlob(name(i), string(model[i]))
		case 5:
			wantText(t, name(i), open[i].ReadAll(), string(model[i]))
		case 6, 7:
			shut(i)
		case 8:
			if i != j {
				shut(j)
				m.Rename(name(i), name(j))
				model[j], open[j] = model[i], open[i]
				delete(model, i)
				delete(open, i)
			}
		case 9:
			shut(i)
			m.Remove(name(i))
			delete(model, i)
		case 10:
			check(t, os.Chmod(m.Path(name(i)), os.FileMode(0o600+off%64)))
		case 11:
			m.Rename(dir, dir+"d")
			dir += "d"
		}
	}
	quiet()
	want := map[string]string{}
	for i, text := range model {
		shut(i)
		want[name(i)] = string(text)
	}
	awaitUploads(m)
	if slices.Contains(flags, "--exclusive") {
		want[".blobfused-lock"] = ""
	}
	m.Store.WantBlobs(want)
}

func TestRandomEditsSurviveKillsAndLostReplies(t *testing.T) { editThroughFaults(t, 1) }

func TestRandomEditsInTheWriteCacheSurviveKillsAndLostReplies(t *testing.T) {
	editThroughFaults(t, 3, "--exclusive")
}

func TestRandomWriteBackEditsSurviveKillsAndLostReplies(t *testing.T) {
	editThroughFaults(t, 2, "--write-back")
}
