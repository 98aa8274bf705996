package test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"blobfused/internal/testrun"
)

// churner changes a folder of its own, and knows what it should hold.
type churner struct {
	mount *Mount
	root  string // relative to the mount
	rand  *rand.Rand
	files map[string]string // by name below root
	steps atomic.Int64
	names int
	notes []string // when each step began, and on what
}

func (c *churner) note(words ...any) {
	c.notes = append(c.notes, time.Now().UTC().Format("15:04:05.000 ")+fmt.Sprintln(words...))
}

func (c *churner) path(name string) string { return c.mount.Path(filepath.Join(c.root, name)) }

func (c *churner) newName() string {
	c.names++
	return fmt.Sprint("n", c.names)
}

func (c *churner) content() string {
	return noise(byte(c.rand.Uint32()), 1+c.rand.IntN([]int{100, 20 * kib, 600 * kib, 3 * mib}[c.rand.IntN(4)]))
}

// write writes in pieces, so that kills fall between and inside them.
func (c *churner) write(name string, flags int, text string) error {
	f, err := os.OpenFile(c.path(name), os.O_WRONLY|flags, 0o644)
	if err != nil {
		return err
	}
	for rest := text; rest != "" && err == nil; {
		n := min(len(rest), 1+c.rand.IntN(mib))
		_, err = f.WriteString(rest[:n])
		rest = rest[n:]
	}
	if err == nil && c.rand.IntN(8) == 0 {
		err = f.Sync()
	}
	if closed := f.Close(); err == nil {
		return closed
	}
	return err
}

func (c *churner) verify(name string) error {
	data, err := os.ReadFile(c.path(name))
	if err == nil && string(data) != c.files[name] {
		return fmt.Errorf("%s holds %d wrong bytes, not the %d written", c.path(name), len(data), len(c.files[name]))
	}
	return err
}

// step keeps each file alone in a directory.
func (c *churner) step() error {
	names := slices.Sorted(maps.Keys(c.files))
	if len(names) < 3 {
		dir := c.newName()
		name := filepath.Join(dir, c.newName())
		c.note("create", name)
		c.files[name] = c.content()
		if err := os.Mkdir(c.path(dir), 0o755); err != nil {
			return err
		}
		return c.write(name, os.O_CREATE|os.O_EXCL, c.files[name])
	}
	name := names[c.rand.IntN(len(names))]
	dir, text := filepath.Dir(name), c.files[name]
	if err := c.verify(name); err != nil {
		return err
	}
	move := func(from, to, newName string) error {
		delete(c.files, name)
		c.files[newName] = text
		return os.Rename(c.path(from), c.path(to))
	}
	kinds := []string{"overwrite", "append", "rename", "rename directory", "save", "list", "remove"}
	kind := kinds[c.rand.IntN(len(kinds))]
	c.note(kind, name)
	switch kind {
	case "overwrite":
		c.files[name] = c.content()
		return c.write(name, os.O_TRUNC, c.files[name])
	case "append":
		more := c.content()
		c.files[name] += more
		return c.write(name, os.O_APPEND, more)
	case "rename":
		to := filepath.Join(dir, c.newName())
		return move(name, to, to)
	case "rename directory":
		to := c.newName()
		return move(dir, to, filepath.Join(to, filepath.Base(name)))
	case "save": // as an editor saves
		c.files[name] = c.content()
		if err := c.write(name+".tmp", os.O_CREATE|os.O_EXCL, c.files[name]); err != nil {
			return err
		}
		return os.Rename(c.path(name+".tmp"), c.path(name))
	case "list":
		entries, err := os.ReadDir(c.path("."))
		if err == nil && len(entries) != len(names) {
			return fmt.Errorf("%s lists %v, want the directories of %v", c.path("."), entries, names)
		}
		return err
	}
	delete(c.files, name)
	if err := os.Remove(c.path(name)); err != nil {
		return err
	}
	return os.Remove(c.path(dir))
}

// scanner reads random ranges through one open file, past the kernel's cache.
func scanner(f *File, want string, random *rand.Rand) func() error {
	return func() error {
		off := random.IntN(len(want))
		got := make([]byte, min(len(want)-off, 1+random.IntN(mib)))
		if err := unix.Fadvise(f.FD(), 0, 0, unix.FADV_DONTNEED); err != nil {
			return err
		}
		if _, err := io.ReadFull(io.NewSectionReader(f.Raw, int64(off), int64(len(got))), got); err != nil {
			return err
		}
		if string(got) != want[off:][:len(got)] {
			return fmt.Errorf("%s has wrong bytes from %d", f.Raw.Name(), off)
		}
		time.Sleep(5 * time.Millisecond)
		return nil
	}
}

func TestChaos(t *testing.T) {
	kills, upgrades := sized(12, 100), sized(2, 10)
	seed := testrun.Seed(t)
	a := newPlainBed(t)
	s := a.Supervisor
	s.MayRestart = true
	in := installFor(s)
	b := a.OtherContainer()
	forbidLateChanges(a)
	forbidLateChanges(b)
	big := noise(1, 24*mib)
	a.Store.Put("big", big)
	mounts := []*Mount{a.Mount(), a.Mount(), b.Mount("--write-back"), a.Mount("-o", "ro")}

	stop, cancel := context.WithCancel(t.Context())
	defer cancel()
	load, failed := errgroup.WithContext(stop)
	repeat := func(step func() error) {
		load.Go(func() (err error) {
			for err == nil && failed.Err() == nil {
				err = step()
			}
			return err
		})
	}
	var churners []*churner
	for i := range 5 {
		c := &churner{mount: mounts[i%3], root: fmt.Sprint("churn", i), rand: rand.New(rand.NewPCG(seed, uint64(i))), files: map[string]string{}}
		c.mount.Mkdir(c.root)
		churners = append(churners, c)
		repeat(func() error {
			defer c.steps.Add(1)
			if err := c.step(); err != nil {
				return fmt.Errorf("%w, after:\n%s", err, tail(strings.Join(c.notes, ""), 30))
			}
			return nil
		})
	}
	steps := func() (n int64) {
		for _, c := range churners {
			n += c.steps.Load()
		}
		return n
	}
	for i, m := range []*Mount{mounts[0], mounts[3]} {
		repeat(scanner(m.Open("big", os.O_RDONLY), big, rand.New(rand.NewPCG(seed+1, uint64(i)))))
	}
	// One file stays open and unsaved through everything.
	diary, lines := mounts[1].Create("diary"), ""
	repeat(func() error {
		line := fmt.Sprintln("line at", len(lines))
		lines += line
		time.Sleep(5 * time.Millisecond)
		_, err := diary.Raw.WriteString(line)
		return err
	})
	// STATFS always reaches the worker and never storage, so its wait is the outage.
	var longest atomic.Int64
	repeat(func() error {
		for _, m := range mounts {
			start := time.Now()
			err := unix.Statfs(m.Dir, new(unix.Statfs_t))
			if err != nil {
				return fmt.Errorf("statfs %s: %w", m.Dir, err)
			}
			longest.Store(max(longest.Load(), int64(time.Since(start))))
		}
		time.Sleep(5 * time.Millisecond)
		return nil
	})

	random := rand.New(rand.NewPCG(seed+2, 0))
	events := slices.Concat(slices.Repeat([]bool{false}, kills), slices.Repeat([]bool{true}, upgrades))
	random.Shuffle(len(events), func(i, j int) { events[i], events[j] = events[j], events[i] })
	var outages []time.Duration
	for _, upgrade := range events {
		if random.IntN(5) > 0 { // else strike again at once, perhaps in the replay
			target := steps() + 1 + random.Int64N(20)
			eventually(t, 2*patience, "progress", func() bool { return steps() >= target || failed.Err() != nil })
		}
		if failed.Err() != nil {
			break
		}
		if upgrade {
			in.replace(`cp "$1" "$2"`)
			s.Must("upgrade")
		} else {
			old := s.signalWorker(syscall.SIGKILL)
			eventually(t, patience, "the worker to die", func() bool { return !alive(old) })
		}
		outages = append(outages, time.Duration(longest.Swap(0)))
	}
	cancel()
	if err := load.Wait(); err != nil {
		t.Fatalf("%v\nthe containers hold %q and %q", err, a.Store.Names(), b.Store.Names())
	}
	outages = append(outages, time.Duration(longest.Load()))
	diary.Close()

	slices.Sort(outages)
	t.Logf("%d kills, %d upgrades, %d steps; the wait for service: median %v, longest %v",
		kills, upgrades, steps(), outages[len(outages)/2].Round(time.Millisecond), slices.Max(outages).Round(time.Millisecond))
	wantAtMost(t, "the longest wait for service", slices.Max(outages), time.Second)
	status := s.Status()
	wantEqual(t, "the restarts and upgrades", []int{status.WorkerRestarts, status.Upgrades}, []int{kills, upgrades})

	want := map[*Store]map[string]string{a.Store: {"big": big, "diary": lines}, b.Store: {}}
	for _, c := range churners {
		for name, text := range c.files {
			want[c.mount.Store][filepath.Join(c.root, name)] = text
		}
	}
	s.Must("unmount", "all")
	s.awaitNoMounts()
	wantEqual(t, "the journal", s.Status().Journal, status.Journal[:0])
	for store, blobs := range want {
		store.WantBlobs(blobs)
	}
}
