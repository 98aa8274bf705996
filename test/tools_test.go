package test

import (
	"testing"

	"blobfused/internal/testrun"
)

// Each tool works on one machine. Its results are checked there, and then
// through a second supervisor whose cache is empty.
func useTool(t *testing.T, work, verify string, args ...string) {
	t.Helper()
	m := mountEmpty(t)
	m.Sh(work, args...)
	m.Sh(verify, args...)
	m.Unmount()
	wantEqual(t, "journal entries", len(m.Supervisor.Status().Journal), 0)
	m.Elsewhere().MountAt(m.Dir, nil).Sh(verify, args...)
}

// sampleTree has the kinds of thing that archivers trip over.
func sampleTree(t *testing.T) string {
	t.Helper()
	dir := tempDir(t)
	shell(dir, `
		mkdir -p src/deep/er empty 'with space'
		for i in $(seq 12); do seq "$i" 3000 >"src/$i.txt"; done
		seq 300000 >src/deep/er/large
		printf '#!/bin/sh\n' >run.sh; chmod 755 run.sh
		echo secret >'with space/größe #1.'; chmod 400 'with space/größe #1.'
		: >src/nothing
		ln -s src/1.txt link; ln -s /nowhere dangling
		chmod 750 src/deep
		find . -depth -exec touch -hd '2021-03-04 05:06:07.123456789' {} +`).Must(t)
	return dir
}

// sameTree compares the tree in "copy" with the one in $1.
const sameTree = `
	describe() { (cd "$1"; find . -printf '%p %y %m %U:%G %T@ %l\n' | sort); }
	diff -r --no-dereference "$1" copy
	diff <(describe "$1") <(describe copy)`

func TestToolGit(t *testing.T) {
	testrun.Slow(t)
	useTool(t, `
		git config --global user.name Test; git config --global user.email test@example.invalid
		git init -q -b main --template= repo; cd repo
		cp -a "$1"/. .; git add -A; git commit -qm one
		git checkout -qb side; git mv src/deep src/moved; echo side >>src/2.txt; git commit -qam side
		git checkout -q main; echo main >>src/3.txt; git rm -q src/4.txt; git commit -qam main
		git merge -q --no-edit side
		git gc -q
		echo last >>src/5.txt; git commit -qam last
		git clone -q --template= . ../clone`, `
		for repo in repo clone; do
			git -C $repo fsck --strict
			test -z "$(git -C $repo status --porcelain)"
			test "$(git -C $repo rev-list --count HEAD)" = 5
			test -x $repo/run.sh -a -L $repo/link
		done`, sampleTree(t))
}

func TestToolRsync(t *testing.T) {
	testrun.Slow(t)
	useTool(t, `
		rsync -aX "$1"/ copy/
		echo changed >>"$1"/src/deep/er/large; rm "$1"/src/2.txt; touch -d @1600000000 "$1"/src
		rsync -aX --delete "$1"/ copy/
		echo again >>"$1"/src/deep/er/large
		rsync -aX --inplace --no-whole-file "$1"/ copy/`, `
		diff /dev/null <(rsync -aX --delete --itemize-changes "$1"/ copy/)`+sameTree, sampleTree(t))
}

func TestToolTar(t *testing.T) {
	testrun.Slow(t)
	useTool(t, `
		tar -C "$1" --format=posix -czf tree.tgz .
		mkdir copy; tar -C copy -xpf tree.tgz`, `
		tar -C copy -df tree.tgz`+sameTree, sampleTree(t))
}

func TestToolSQLite(t *testing.T) {
	testrun.Slow(t)
	useTool(t, `
		for mode in delete wal; do
			test "$(sqlite3 $mode.db "pragma journal_mode=$mode")" = $mode
			sqlite3 $mode.db 'create table t(id integer primary key, v blob); create index by_v on t(v);
				insert into t select value, randomblob(300) from generate_series(1, 5000);
				begin; delete from t; rollback; delete from t where id % 5 = 0; vacuum'
			seq 6001 6012 | xargs -P3 -I{} sqlite3 -cmd '.timeout 120000' $mode.db 'insert into t values({}, randomblob(300))'
		done`, `
		for mode in delete wal; do
			diff <(printf 'ok\n4012\n%s\n' $mode) <(sqlite3 $mode.db 'pragma integrity_check; select count(*) from t; pragma journal_mode')
		done`)
}

func usePython(t *testing.T, imports, work, verify string) {
	t.Helper()
	prelude := "import numpy as np, " + imports + "\ndata = np.random.default_rng(1).random((600, 1000))\n"
	useTool(t, `/usr/bin/python3 -c "$1"`, `/usr/bin/python3 -c "$2"`, prelude+work, prelude+verify)
}

func TestToolHDF5(t *testing.T) {
	testrun.Slow(t)
	usePython(t, "h5py", `
with h5py.File("a.h5", "w") as f:
    f.create_dataset("g/d", data=data[:300], maxshape=(None, 1000), chunks=(50, 100), compression="gzip")
with h5py.File("a.h5", "r+") as f:
    f["g/d"].resize(600, axis=0)
    f["g/d"][300:] = data[300:]
    f.attrs["unit"] = "dBZ"`, `
with h5py.File("a.h5") as f:
    assert (f["g/d"][:] == data).all() and f.attrs["unit"] == "dBZ"`)
}

func TestToolNetCDF(t *testing.T) {
	testrun.Slow(t)
	usePython(t, "netCDF4", `
for kind in "NETCDF4", "NETCDF3_CLASSIC":
    with netCDF4.Dataset(kind, "w", format=kind) as f:
        f.createDimension("t", None)
        f.createDimension("x", 1000)
        f.createVariable("v", "f8", ("t", "x"))[:300] = data[:300]
    with netCDF4.Dataset(kind, "a") as f:
        f["v"][300:600] = data[300:]
        f.title = "a header that grows " * 20`, `
for kind in "NETCDF4", "NETCDF3_CLASSIC":
    with netCDF4.Dataset(kind) as f:
        assert (f["v"][:] == data).all() and len(f.title) == 400`)
}

func TestToolZarr(t *testing.T) {
	testrun.Slow(t)
	usePython(t, "zarr", `
zarr.open_group("a.zarr", "w").create_dataset("old", data=data[:10])
group = zarr.open_group("a.zarr", "w")
array = group.zeros("new", shape=data.shape, chunks=(200, 250), dimension_separator="/")
array[:250], array[250:] = data[:250], data[250:]
group.move("new", "g/d")
zarr.consolidate_metadata("a.zarr")`, `
group = zarr.open_consolidated("a.zarr", mode="r")
assert (group["g/d"][:] == data).all() and list(zarr.open_group("a.zarr", "r")) == ["g"]`)
}

func TestToolEditors(t *testing.T) {
	testrun.Slow(t)
	useTool(t, `
		command -v vim.tiny
		echo 'one two three' >notes; chmod 640 notes
		edit() { vim.tiny -u NONE -N -i NONE -es -c "set backup backupskip= updatecount=1 backupcopy=$1" -c "$2" -c wq notes; }
		edit no s/one/1/
		edit yes s/two/2/
		sed -i s/three/3/ notes`, `
		diff <(printf '1 2 3\n1 two three\n640\nnotes\nnotes~\n') <(cat notes notes~; stat -c %a notes; ls -A)`)
}

func TestToolPythonVirtualEnvironment(t *testing.T) {
	testrun.Slow(t)
	m := newPlainBed(t).Mount()
	const verify = `env/bin/python -c 'import sample, sys; assert sample.answer == 42 and sys.prefix.endswith("/env")'; env/bin/pip --version`
	m.Sh(`
		/usr/bin/python3 -m venv --without-pip env
		wheel=$(echo /usr/share/python-wheels/pip-*.whl)
		env/bin/python "$wheel/pip" install -q --no-index --no-compile --disable-pip-version-check --ignore-installed "$wheel"
		echo 'answer = 42' >"$(echo env/lib/*/site-packages)/sample.py"`)
	m.Sh(verify)
	m.Unmount()
	m.Elsewhere().MountAt(m.Dir, nil).Sh(verify)
}
