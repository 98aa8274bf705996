package test

import (
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

// machineScript gives $1 a machine to itself, as root in a fresh clone: its changes
// to the system's folders, its mounts and its processes all end with it.
const machineScript = `
umount --all --lazy --no-canonicalize --types fuse.blobfused || true # only this namespace's copies
layers=$(mktemp -d)
mount -t tmpfs layers "$layers"
for dir in /etc /usr /var/lib /var/cache /var/log /sbin; do
	[ -L $dir ] && continue
	mkdir -p "$layers$dir/upper" "$layers$dir/work"
	mount -t overlay overlay -o "lowerdir=$dir,upperdir=$layers$dir/upper,workdir=$layers$dir/work" $dir
done
mount -t tmpfs run /run
: >/etc/fstab
rm -rf /etc/blobfused /var/lib/blobfused /var/cache/blobfused /usr/local/bin/blobfuse* /usr/bin/blobfuse*

git init -q "$HOME/origin"
tar -C "$REPO" -c --exclude={./.git,./.tools,./bin,./dist} . | tar -C "$HOME/origin" -x --no-same-owner
git -C "$HOME/origin" add .
git -C "$HOME/origin" -c user.name=test -c user.email=test@localhost commit -qm tree
git clone -q "file://$HOME/origin" "$HOME/clone"
cd "$HOME/clone"
ln -s "$REPO/.tools" .tools

# Like sudo, it passes on no credential. The endpoint stands in for Azure's.
sudo() { env -i PATH="$PATH" HOME="$HOME" AZURE_STORAGE_BLOB_ENDPOINT="$AZURE_STORAGE_BLOB_ENDPOINT" "$@"; }
set +h -x
eval "$1"
`

func onOwnMachine(t *testing.T, b *Bed, script string) string {
	t.Helper()
	needRoot(t)
	repo, err := filepath.Abs("..")
	check(t, err)
	script = strings.NewReplacer(
		"myaccount", b.Store.Raw.Account.Name, "MY_KEY", b.Store.Raw.Account.Key, "mycontainer", b.Store.Raw.Container,
		"/tmp/blobfuse", tempDir(t), "/mnt/data", filepath.Join(tempDir(t), "data"),
	).Replace(script)
	c := shell("", machineScript, script)
	c.Args = append([]string{"unshare", "--mount", "--propagation=private", "--pid", "--kill-child", "--mount-proc"}, c.Args...)
	c.Env = []string{
		"REPO=" + repo, "HOME=" + tempDir(t), "PATH=/usr/local/bin:" + os.Getenv("PATH") + ":/usr/sbin:/sbin",
		"AZURE_STORAGE_BLOB_ENDPOINT=" + b.Endpoint(), "ARCHES=" + runtime.GOARCH, "GOPROXY=off", "GOFLAGS=-buildvcs=false",
	}
	for _, name := range []string{"GOCACHE", "GOMODCACHE"} {
		value := Command{Args: []string{"go", "env", name}, Env: os.Environ()}.Must(t)
		c.Env = append(c.Env, name+"="+strings.TrimSpace(value))
	}
	return c.Must(t)
}

// install is `make install` with the binary built already, for pages that are not about building.
func install(t *testing.T) string {
	return "install -D " + plainBinary(t) + " bin/blobfused\nmake install\n"
}

// ownAccountBed is for commands that mount every container: no other test's
// come and go in its Azurite.
func ownAccountBed(t *testing.T) *Bed {
	server, err := testbed.StartAzurite(testbed.AzuriteOptions{})
	check(t, err)
	t.Cleanup(server.Close)
	azurite = server // each test has a process to itself
	return newBed(t)
}

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// commandsOf joins the shell blocks of a page, with setUp before each.
func commandsOf(t *testing.T, page string, setUp ...string) (script string) {
	for _, block := range shellBlock.FindAllStringSubmatch(readOrEmpty("../"+page), -1) {
		script += strings.Join(setUp, "\n") + "\n" + block[1]
	}
	if script == "" {
		t.Fatalf("%s has no commands", page)
	}
	// bash -e lets a failure before && pass.
	return strings.ReplaceAll(script, " && ", "\n")
}

func TestReadmeLeadsFromACloneToAMount(t *testing.T) {
	testrun.Slow(t)
	b := newBed(t)
	script := strings.Replace(commandsOf(t, "README.md"), "make test", ": make test is what runs this", 1)
	out := onOwnMachine(t, b, script+`
test -z "$(findmnt -t fuse.blobfused)"
test -z "$(find "$TMPDIR" -maxdepth 1 -name 'blobfused-demo.*')"
`)
	if strings.Count(out, "hello from the mount\n") != 1 || !strings.Contains(out, "07,2.5") {
		t.Errorf("the demo showed:\n%s", out)
	}
	b.Store.WantBlobs(map[string]string{"hello.txt": "hello\n"})
}

func TestConfigurationAndMigrationPagesRun(t *testing.T) {
	testrun.Slow(t)
	onOwnMachine(t, ownAccountBed(t), install(t)+commandsOf(t, "docs/configuration.md")+commandsOf(t, "docs/migration.md")+`
echo "blobfuse2 $HOME/data fuse3 defaults,_netdev,--config-file=$HOME/mount.yaml,allow_other 0 0" >/etc/fstab
echo "mycontainer $HOME/account fuse.blobfused ro,config-file=$HOME/connection.cfg 0 0" >>/etc/fstab
sudo mount -a
sudo mount -a
test "$(blobfuse2 mount list | wc -l)" = 2
blobfuse2 unmount all

for command in $(blobfused completion words); do
	man blobfused | grep -w -- "$command" >/dev/null
done
set +eu # bash-completion is written for interactive shells
source /usr/share/bash-completion/bash_completion
source /usr/local/share/bash-completion/completions/blobfused
COMP_LINE="blobfused mount dir --exclusive-" COMP_WORDS=($COMP_LINE) COMP_CWORD=3 COMP_POINT=${#COMP_LINE}
__start_blobfused
test "${COMPREPLY[*]}" = --exclusive-wait
`)
}

func TestOrdinaryUserMountsAnFstabLine(t *testing.T) {
	testrun.Slow(t)
	b := newBed(t)
	onOwnMachine(t, b, install(t)+`useradd --create-home --home-dir /run/home fstabuser
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
cd /run/home
as_user() { setpriv --reuid=fstabuser --regid=fstabuser --clear-groups --reset-env "$@"; }
as_user mkdir mycontainer # so mount(8) passes the first field as a path
printf '%s\n' "accountName myaccount" "accountKey MY_KEY" "blobEndpoint $AZURE_STORAGE_BLOB_ENDPOINT" >a.cfg
for type in blobfused fuse.blobfused; do
	echo "mycontainer $PWD/mycontainer $type noauto,user,config-file=$PWD/a.cfg 0 0" >/etc/fstab
	as_user mount "$PWD/mycontainer"
	as_user cp /dev/null "mycontainer/$type"
	test -n "$(as_user blobfused mount list)"
	as_user blobfused unmount all
done
`)
	b.Store.WantBlobs(map[string]string{"blobfused": "", "fuse.blobfused": ""})
}

func TestIdentitiesPageRuns(t *testing.T) {
	testrun.Slow(t)
	b := newTokenBed(t)
	b.Store.Put("file", "text")
	out := onOwnMachine(t, b.Bed, install(t)+commandsOf(t, "docs/identities.md",
		"export SSL_CERT_FILE="+b.caFile+" MSI_ENDPOINT="+b.authority+"/msi MSI_SECRET="+identitySecret))
	if !strings.HasSuffix(out, "file\n") || b.issued.Load() != 1 {
		t.Errorf("with %d tokens, the page showed:\n%s", b.issued.Load(), out)
	}
}

func TestOperationsPageRuns(t *testing.T) {
	testrun.Slow(t)
	b := newBed(t)
	b.Store.Put("file", "text")
	onOwnMachine(t, b, install(t)+commandsOf(t, "docs/operations.md",
		"mkdir -p /mnt/data",
		"AZURE_STORAGE_ACCOUNT=myaccount AZURE_STORAGE_ACCESS_KEY=MY_KEY blobfused mount /mnt/data --container-name=mycontainer"))
}

func TestInstallPageRunsAndAPackageUpgradeKeepsMounts(t *testing.T) {
	testrun.Slow(t)
	b := newBed(t)
	const removal = "sudo umount /mnt/data\n"
	before, after, found := strings.Cut(commandsOf(t, "docs/install.md"), removal)
	if !found {
		t.Fatal("the page no longer removes its mount")
	}
	out := onOwnMachine(t, b, before+`
test "$(command -v blobfused)" = /usr/bin/blobfused
test -x "$HOME/.local/bin/blobfused"
systemd-analyze verify /usr/lib/systemd/system/blobfused.service
test "$(ls dist | wc -l)" = 4

# A package with updatedb comes after ours.
rm -f /etc/updatedb.conf
mkdir -p ~/locate/{DEBIAN,etc}
printf '%s\n' 'Package: stand-in-locate' 'Version: 1' 'Architecture: all' 'Maintainer: none' 'Description: none' >~/locate/DEBIAN/control
echo /etc/updatedb.conf >~/locate/DEBIAN/conffiles
echo 'PRUNEFS="nfs"' >~/locate/etc/updatedb.conf
dpkg-deb --build ~/locate
sudo dpkg -i ~/locate.deb
grep -x 'PRUNEFS="fuse.blobfused nfs"' /etc/updatedb.conf

exec 3>/mnt/data/file
echo before >&3
rm -r dist
make package VERSION=999.0.0
sudo dpkg -i dist/*.deb
echo after >&3
exec 3>&-
blobfused status --json
`+removal+after+`
test ! -e /usr/bin/blobfused
grep -x 'PRUNEFS="nfs"' /etc/updatedb.conf
test ! -L /etc/systemd/system/multi-user.target.wants/blobfused.service
`)
	if !regexp.MustCompile(`"version": ?"999.0.0"`).MatchString(out) {
		t.Errorf("the supervisor is not the new package's:\n%s", out)
	}
	b.Store.WantBlobs(map[string]string{"file": "before\nafter\n"})
}
