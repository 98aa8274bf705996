package test

import (
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func TestAwkwardNamesAreRenamedInStorage(t *testing.T) {
	m := mountEmpty(t)
	want := map[string]string{}
	for _, name := range []string{"a#b", "a?b=c&d", "100%", "%41", "%2F", "a+b", " lead", "trail ", "größe", "日本語", "😀", `q"'<&>`, "a;b:c*"} {
		m.Mkdir("in " + name)
		m.Write("in "+name+"/"+name, name)
		m.Write("in "+name+"/"+name+"2", "replaced")
		m.Rename("in "+name+"/"+name, "in "+name+"/"+name+"1")
		m.Rename("in "+name+"/"+name+"1", "in "+name+"/"+name+"2")
		m.Rename("in "+name, name)
		want[name+"/"+name+"2"] = name
	}
	m.Store.WantBlobs(want)
	wantEqual(t, "blobs, with the markers", len(m.Store.Names()), 2*len(want))
}

func TestNamesThatTheServiceWouldMangleStayApart(t *testing.T) {
	names := []string{
		"a", "a.", "a..", "a．", `a\b`, "a＼b", "a‛＼b", "‛", "tab\t", "tab␉", "new\nline", "del\x7f", "...", "A", "é", "e\u0301",
	}
	m := mountEmpty(t)
	m.Mkdir("dir.")
	for _, name := range names {
		m.Write("dir./"+name, name)
	}
	blobs := m.Store.Blobs()
	wantEqual(t, "blobs", len(blobs), len(names))
	for stored, name := range map[string]string{"a．": "a.", "a＼b": `a\b`, "tab␉": "tab\t"} {
		wantEqual(t, "the blob "+stored, blobs["dir．/"+stored], name)
	}

	other := m.Elsewhere().Mount()
	other.Rename("dir.", `dir\`)
	other.WantList(`dir\`, slices.Sorted(slices.Values(names))...)
	for _, name := range names {
		other.WantFile(`dir\/`+name, name)
		other.Remove(`dir\/` + name)
	}
	wantEqual(t, "the blobs", m.Store.Names(), []string{"dir＼"})
}

func TestNamesThatAreNotTextWorkOrAreRefused(t *testing.T) {
	m := mountEmpty(t)
	stored := map[string]bool{}
	for _, name := range []string{"latin\xe9", "latin\xe8", "c1\u0085"} {
		if err := os.WriteFile(m.Path(name), []byte(name), 0o644); err != nil {
			wantErr(t, "creating "+name, err, syscall.EINVAL)
		} else {
			stored[name] = true
		}
	}
	other := m.Elsewhere().Mount()
	other.WantList(".", slices.Sorted(maps.Keys(stored))...)
	for name := range stored {
		other.WantFile(name, name)
	}
}

func TestNamesPastTheLimitsAreRefusedAtOnce(t *testing.T) {
	segment := strings.Repeat("n", 255)
	wide := strings.Repeat(segment+"/", 3) + segment[:250] // leaves room for 5 characters
	deep := strings.Repeat("d/", 252) + "d"
	m := mountWith(t, map[string]string{wide + "/fits": "1", deep + "/f": "2", "file": "3", "dir/long-child": "4"})
	m.Write(wide+"/12345", "5")

	tooLong := func(what string, err error) { t.Helper(); wantErr(t, what, err, syscall.ENAMETOOLONG) }
	_, err := os.Create(m.Path(segment + "n"))
	tooLong("a segment of 256 bytes", err)
	_, err = os.Create(m.Path(wide + "/123456"))
	tooLong("a name of 1,025 characters", err)
	tooLong("mkdir", os.Mkdir(m.Path(wide+"/123456"), 0o755))
	tooLong("rename", syscall.Rename(m.Path("file"), m.Path(wide+"/123456")))
	tooLong("renaming a directory whose child would not fit", syscall.Rename(m.Path("dir"), m.Path(wide+"/d")))
	m.Mkdir(deep + "/d")
	_, err = os.Create(m.Path(deep + "/d/f"))
	tooLong("255 segments", err)
	m.Store.WantBlobs(map[string]string{wide + "/fits": "1", deep + "/f": "2", "file": "3", "dir/long-child": "4", wide + "/12345": "5"})
}

func TestBlobsThatCannotBeShownLeaveNoPhantoms(t *testing.T) {
	overlong := strings.Repeat("n", 300)
	m := mountWith(t, map[string]string{"/x": "0", "a": "hidden", "a/b": "1", "a//b": "2", "a/" + overlong: "3", overlong + "/y": "4", "z": "5"})
	m.WantList(".", "a/", "z")
	m.WantList("a", "b")
	wantEqual(t, "what find reaches", m.Sh(`find . -type f -exec cat {} +`), "15")
	m.WantNoFile("x")
	m.Supervisor.WantLogged(overlong[:100])
	m.Supervisor.WantLogged("a//")

	// The directory wins with no listing first, too.
	m.Remount()
	wantEqual(t, "the type of a", m.Stat("a").Mode&syscall.S_IFMT, syscall.S_IFDIR)
	m.Remove("a/b")
	wantErr(t, "removing a directory that holds hidden blobs", syscall.Rmdir(m.Path("a")), syscall.ENOTEMPTY)
	m.Store.WantBlob("a//b", "2")
}
