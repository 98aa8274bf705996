package main

// Many small records of one file, read by the libraries that people use for that.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// python runs a script on a file. The system's own interpreter is the one that has its packages.
func python(ctx context.Context, script, name string) error {
	_, err := output(exec.CommandContext(ctx, "/usr/bin/python3", "-I", "-c", "import sys\nname = sys.argv[1]\n"+script, name))
	return err
}

func recordReads(s scale) []workload {
	const member, chunk, every = 16 * kib, 64 * kib, 8
	members, wanted, chunks := s.of(4864), s.of(500), s.of(200)
	table := fmt.Sprintf("import h5py, numpy as np\nrows, width, every = %d, %d, %d\n", chunks*every, chunk/4, every)
	return []workload{{
		name: "zip", title: fmt.Sprintf("%d random members of a cold %s zip", wanted, size(float64(members*member))), goal: goal{Ratio: 1.5},
		reset: madeBy("set.zip", fmt.Sprintf(`import os, zipfile
with zipfile.ZipFile(name, "w") as z:
    for i in range(%d):
        z.writestr(str(i), os.urandom(%d))`, members, member)),
		// zipfile checks each member's CRC.
		work: readBy("set.zip", fmt.Sprintf(`import random, zipfile
z = zipfile.ZipFile(name)
for member in random.Random(1).sample(z.namelist(), %d):
    assert len(z.read(member)) == %d`, wanted, member)),
	}, {
		name: "hdf5", title: fmt.Sprintf("Every eighth chunk of a cold %s HDF5 file", size(float64(chunks*every*chunk))), goal: goal{Ratio: 1.5},
		reset: madeBy("table.h5", table+`with h5py.File(name, "w") as f:
    f.create_dataset("d", data=np.arange(rows * width, dtype="u4").reshape(rows, width), chunks=(1, width))`),
		work: readBy("table.h5", table+`d = h5py.File(name)["d"]
for i in range(0, rows, every):
    assert (d[i] == np.arange(i * width, (i + 1) * width)).all()`),
	}}
}

// madeBy stores the file that a script writes, unless an earlier run has.
func madeBy(name, script string) func(context.Context, container) error {
	return func(ctx context.Context, c container) (err error) {
		if stored, err := c.Stat(ctx, name); stored != nil || err != nil {
			return err
		}
		dir, err := os.MkdirTemp("", "blobfused-bench-")
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
		local := filepath.Join(dir, name)
		if err := python(ctx, script, local); err != nil {
			return err
		}
		return withFile(local, os.O_RDONLY, func(f *os.File) error {
			_, err := c.Client.NewBlockBlobClient(name).UploadFile(ctx, f, nil)
			return err
		})
	}
}

func readBy(name, script string) func(*trial) error {
	return func(t *trial) error { return python(t.ctx, script, t.path(name)) }
}
