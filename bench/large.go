package main

// The workloads that need the fast origin.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/internal/origin"
	"blobfused/internal/testbed"
)

// loaders is how many readers a training job's data loader has.
const loaders = 16

func sized(name string, megabytes int) file { return origin.NewFile(name, int64(megabytes)*mib) }

func label(f file) string { return size(float64(f.Size)) }

func fastReads(s scale) []workload {
	large, big := sized("large", s.of(2048)), sized("big", s.of(1024))
	shards := make([]file, s.of(256))
	for i := range shards {
		shards[i] = sized(fmt.Sprintf("shards/shard%05d", i), 4)
	}
	samples := s.of(40_000)
	return []workload{{
		name: "stream", title: "Stream " + label(large) + ", near", goal: goal{Ratio: 0.7},
		seed: []file{large}, bytes: large.Size, work: readOnEveryMount(large),
	}, {
		name: "stream-far", title: "Stream " + label(big) + ", far", goal: goal{Ratio: 0.5}, link: origin.Far,
		seed: []file{big}, bytes: big.Size, work: readOnEveryMount(big),
	}, {
		name: "shards", title: fmt.Sprintf("%d files of 4 MiB in name order, one reader", len(shards)), goal: goal{Ratio: 0.2},
		seed: shards, bytes: int64(len(shards)) * shards[0].Size, work: readDirectory(shards),
	}, {
		name: "mapped", title: "A mapped " + label(big) + " model, in shuffled pieces of 2 MiB", goal: goal{Ratio: 1},
		seed: []file{big}, bytes: big.Size, work: copyMapped(big),
	}, {
		name: "from-disk", title: label(big) + " again from the disk cache", goal: goal{Ratio: 1},
		seed: []file{big}, bytes: big.Size, prepare: readAndForget(big), work: readOnEveryMount(big),
	}, {
		name: "shuffled", title: fmt.Sprintf("%d files of 8 KiB, shuffled, %d readers", samples, loaders), goal: goal{Ratio: 0.25},
		many: dataSet(samples, 8*kib), timeouts: 2, work: listAndReadShuffled,
	}}
}

func fastWrites(s scale) []workload {
	upload := func(w workload, f file, piece int64) workload {
		w.closing, w.reset, w.stored, w.bytes, w.work = storedAnyhow, holding(nil), []file{f}, f.Size, writeFrom(f, 0, piece)
		return w
	}
	large, big, log := sized("large", s.of(2048)), sized("big", s.of(1024)), sized("log", s.of(256))
	return []workload{
		upload(workload{name: "upload", title: "Upload " + label(large) + " in 1 MiB writes, near", goal: goal{Ratio: 0.7}}, large, mib),
		upload(workload{name: "upload-far", title: "Upload " + label(big) + ", far", goal: goal{Ratio: 0.6}, link: origin.Far}, big, mib),
		upload(workload{name: "4k", title: label(log) + " in 4 KiB writes", goal: goal{OfNoop: 1.2}}, log, 4*kib),
		upload(workload{
			name: "4k-exclusive", title: label(log) + " in 4 KiB writes (--exclusive)", goal: goal{Ratio: 1}, setup: setup{exclusive: true},
		}, log, 4*kib),
	}
}

// manyFiles shows that neither time for each file nor memory grows with their number.
func manyFiles(s scale) []workload {
	const memoryMB = 256
	of := func(name string, n int, g goal) workload {
		g.Memory, g.Requests = memoryMB*mib, max(10, n/100)
		return workload{
			name: name, title: fmt.Sprintf("%d warm files of 2 KiB after a restart, shuffled", n), goal: g,
			alone: true, timeouts: 10, setup: setup{readOnly: true, immutable: true, memoryMB: memoryMB},
			many: dataSet(n, 2*kib), prepare: warmAndRestart, work: readShuffled,
		}
	}
	return []workload{of("tenth", s.of(100_000), goal{}), of("million", s.of(1_000_000), goal{Than: "tenth", Times: 12})}
}

// slowConnections shows that memory alone bounds the requests in flight. From 512 MiB
// on, 2 MiB/s a connection keeps two cores busy, so the larger sizes get a slower link.
func slowConnections(s scale) []workload {
	series := func(name string, bandwidth int64, memories ...int) (all []workload) {
		big := sized("big", s.of(1024))
		var g goal
		for _, memoryMB := range memories {
			w := workload{
				name:  fmt.Sprint(name, "-", memoryMB),
				title: fmt.Sprintf("Stream %s at %s/s a connection, memory-mb: %d", label(big), size(float64(bandwidth)), memoryMB),
				goal:  g, alone: true, setup: setup{memoryMB: memoryMB}, link: testbed.Link{Latency: 20 * time.Millisecond, Bandwidth: bandwidth},
				seed: []file{big}, bytes: big.Size, work: readOnEveryMount(big),
			}
			all, g = append(all, w), goal{Than: w.name, Times: 0.8}
		}
		return all
	}
	return append(series("slow", 2*mib, 128, 256, 512), series("slower", 256*kib, 512, 2048)...)
}

// dataSet makes n files, a thousand to a directory.
func dataSet(n int, size int64) func() []file {
	return func() []file {
		files := make([]file, n)
		for i := range files {
			files[i] = origin.NewFile(fmt.Sprintf("data/%05d/sample%08d", i/1000, i), size)
		}
		return files
	}
}

func shuffled(n int) []int { return rand.New(rand.NewPCG(1, 1)).Perm(n) }

// readShuffled reads the seed as one epoch of training does.
func readShuffled(t *trial) error {
	files := t.workload.seed
	order := shuffled(len(files))
	return each(t.ctx, loaders, loaders, func(ctx context.Context, first int) error {
		c := new(reader)
		for i := first; i < len(order) && ctx.Err() == nil; i += loaders {
			if err := c.readFile(t.mounts[0], files[order[i]]); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

// listAndReadShuffled first finds the names, as a loader with no index does.
func listAndReadShuffled(t *trial) error {
	files, listed := t.workload.seed, 0
	for i, f := range files {
		if i > 0 && path.Dir(f.Name) == path.Dir(files[i-1].Name) {
			continue
		}
		entries, err := os.ReadDir(t.path(path.Dir(f.Name)))
		if err != nil {
			return err
		}
		listed += len(entries)
	}
	if listed != len(files) {
		return fmt.Errorf("the listings have %d entries instead of %d", listed, len(files))
	}
	return readShuffled(t)
}

func warmAndRestart(t *trial) error {
	if _, err := t.call(t.supervisorEnv(), "warm", t.mounts[0]); err != nil {
		return err
	}
	if err := t.restart(); err != nil {
		return err
	}
	return pageIn(filepath.Join(t.dir, "state", "cache"))
}

// pageIn reads the files below dir into the kernel's page cache. A host that reclaims idle
// pages would otherwise have dropped those of a long warm-up, and kept those of a short one.
func pageIn(dir string) error {
	return filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			err = withFile(name, os.O_RDONLY, func(r *os.File) error {
				_, err := io.Copy(io.Discard, r)
				return err
			})
		}
		if name != dir && errors.Is(err, fs.ErrNotExist) { // the supervisor has just removed it
			return nil
		}
		return err
	})
}

// readAndForget leaves f in the system's own cache, and not in the kernel's pages of the mount.
func readAndForget(f file) func(*trial) error {
	return func(t *trial) error {
		return errors.Join(readOnEveryMount(f)(t), withFile(t.path(f.Name), os.O_RDONLY, func(r *os.File) error {
			return unix.Fadvise(int(r.Fd()), 0, 0, unix.FADV_DONTNEED)
		}))
	}
}

// readMapped maps a file, and checks it in shuffled pieces as a model's tensors are loaded.
func readMapped(name string, f file) error {
	const piece = 2 * mib
	return withFile(name, os.O_RDONLY, func(r *os.File) error {
		data, err := unix.Mmap(int(r.Fd()), 0, int(f.Size), unix.PROT_READ, unix.MAP_PRIVATE)
		if err != nil {
			return err
		}
		tensors, buffer := slices.Collect(slices.Chunk(data, piece)), make([]byte, piece)
		for _, i := range shuffled(len(tensors)) {
			n := copy(buffer, tensors[i])
			if !f.Matches(buffer[:n], int64(i)*piece) {
				return fmt.Errorf("%s has wrong bytes in the piece at %d", f.Name, i*piece)
			}
		}
		return unix.Munmap(data)
	})
}
