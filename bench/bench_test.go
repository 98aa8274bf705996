package main

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"blobfused/internal/origin"
	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

func TestMain(m *testing.M) {
	runAsHelper()
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got error %v, want one with %q", err, words)
	}
}

func TestReaderRefusesAnythingButTheFile(t *testing.T) {
	f := origin.NewFile("name", 3*chunk)
	good, err := io.ReadAll(f.Section(0, f.Size))
	check(t, err)
	other, err := io.ReadAll(origin.NewFile("other", f.Size).Section(0, f.Size))
	check(t, err)
	flipped := bytes.Clone(good)
	flipped[len(good)-1]++
	expect := func(parts ...[]byte) error {
		return new(reader).expect(bytes.NewReader(bytes.Join(parts, nil)), f, 0, f.Size)
	}
	check(t, expect(good))
	wantError(t, expect(flipped), "wrong bytes")
	wantError(t, expect(other), "wrong bytes")
	wantError(t, expect(good[chunk:], good[:chunk]), "wrong bytes")
	wantError(t, expect(good, []byte{0}), "wrong bytes")
	wantError(t, expect(good[:f.Size-1]), "ends at")
}

func TestStorageIsHeldToTheExactFiles(t *testing.T) {
	testrun.Integration(t)
	s, err := openOrigin()
	check(t, err)
	defer func() { check(t, s.close()) }()
	c, err := s.newContainer(t.Context())
	check(t, err)
	files := smallFiles("dir", 3)
	check(t, c.populate(t.Context(), files[1:]))
	wantError(t, c.verify(t.Context(), files, nil), "is not in storage")
	wantError(t, c.verify(t.Context(), files[2:], nil), "should not be in storage")

	waited := make(chan error, 1)
	go func() { waited <- c.await(t.Context(), files) }()
	select {
	case err := <-waited:
		t.Fatalf("the clock stopped with a file missing: %v", err)
	case <-time.After(300 * time.Millisecond):
	}
	check(t, c.Put(t.Context(), files[0].Name, make([]byte, files[0].Size), nil))
	check(t, <-waited)
	wantError(t, c.verify(t.Context(), files, nil), "wrong bytes")
}

func TestVerdictIsAgainstTheFastestPeerThatWorked(t *testing.T) {
	runs := func(system string, seconds ...float64) (r result) {
		r.System = system
		for _, s := range seconds {
			r.Samples = append(r.Samples, sample{Seconds: s, CPUSeconds: 1, Down: 5, Memory: 7})
		}
		return r
	}
	broken := runs("blobfuse2-block", 0.1)
	broken.Error = "wrong bytes"
	results := []result{runs(floor, 0.2), runs(ours, 9, 1, 2), runs("blobfuse2-file", 8), broken, runs("rclone", 3, 5)}
	for want, g := range map[string]goal{
		"met":                   {Ratio: 0.5, Down: 5},
		"missed: time":          {Ratio: 0.49},
		"missed: CPU":           {Ratio: 1, LessCPU: true},
		"missed: bytes, memory": {Ratio: 1, Down: 4, Memory: 6},
	} {
		c := compare(workload{goal: g}, results)
		if c.verdict() != want || c.Ratio != 0.5 || c.BestPeer != "rclone" {
			t.Errorf("%+v: %s at %v of %s, want %s", g, c.verdict(), c.Ratio, c.BestPeer, want)
		}
	}
	if got := compare(workload{goal: goal{Ratio: 1}}, results[:2]).verdict(); got != "-" {
		t.Errorf("with no peer the verdict is %q", got)
	}
}

func TestKeptRowsAreReplacedAndJudgedAgainstEachOther(t *testing.T) {
	row := func(name string, g goal, seconds float64) comparison {
		return compare(workload{name: name, goal: g}, []result{{System: ours, Samples: []sample{{Seconds: seconds}}}})
	}
	dir, o := t.TempDir(), options{scale: 1}
	first := newReport(o, nil)
	first.add(row("million", goal{Than: "tenth", Times: 12}, 26))
	check(t, first.save(dir))
	for tenth, want := range map[float64]string{2: "missed: time", 3: "met"} {
		r := newReport(o, nil)
		check(t, r.keep(dir))
		r.add(row("tenth", goal{}, tenth))
		if len(r.Workloads) != 2 || r.Workloads[1].verdict() != want {
			t.Errorf("against %v s, want %q in %+v", tenth, want, r.Workloads)
		}
		check(t, r.save(dir))
	}
	wantError(t, newReport(options{scale: 2}, nil).keep(dir), "another machine, scale")
}

func TestBadArgumentsAreNamed(t *testing.T) {
	for args, words := range map[string]string{
		"-w raed": `no workload "raed"`, "-s s3fs": `no system "s3fs"`, "-n 0": "--runs", "--scale NaN": "--scale",
		"--timeout 0s": "--timeout", "read": "unexpected", "-s rclone --rclone /missing": "cannot run rclone",
	} {
		wantError(t, run(t.Context(), strings.Fields(args), io.Discard, io.Discard), words)
	}
}

func TestEveryWorkloadRunsAndIsPublished(t *testing.T) {
	testrun.Slow(t)
	testrun.Integration(t)
	dir := t.TempDir()
	binary, page := filepath.Join(dir, "blobfused"), filepath.Join(dir, "page.md")
	_, err := output(exec.Command("go", "build", "-buildvcs=false", "-o", binary, "blobfused/cmd/blobfused"))
	check(t, err)
	check(t, os.WriteFile(page, []byte("before\n"+beginMark+"stale\n"+endMark+"after\n"), 0o644))
	var table strings.Builder
	check(t, run(t.Context(), []string{
		"-n1", "--scale=0.01", "-s", "floor,noop-fuse,blobfused", "--blobfused", binary, "--out", dir, "--docs", page,
	}, &table, t.Output()))

	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(dir, name))
		check(t, err)
		return data
	}
	var r report
	check(t, json.Unmarshal(read("results.json"), &r))
	if len(r.Workloads) != len(workloadNames()) {
		t.Errorf("%d workloads ran", len(r.Workloads))
	}
	for _, c := range r.Workloads {
		own, warm := c.of(ours).Typical, slices.Contains([]string{"reread", "small-warm", "immutable", "idle", "from-disk"}, c.Name)
		cold := !warm && c.Goal.Requests == 0 // a restarted mount may list, or not
		if own.Seconds <= 0 || own.Memory <= 0 || warm && own.Requests > 0 || cold && (own.Requests == 0 || own.CPUSeconds <= 0) {
			t.Errorf("%s: %+v", c.Name, own)
		}
	}
	text := string(read("page.md"))
	if !strings.HasPrefix(text, "before\n") || !strings.HasSuffix(text, table.String()+endMark+"after\n") || strings.Contains(text, "stale") {
		t.Errorf("the page is:\n%s", text)
	}
	check(t, xml.Unmarshal(read("page.svg"), new(struct{})))
}

func TestAccountFromTheEnvironmentIsUsedAndLeftEmpty(t *testing.T) {
	testrun.Integration(t)
	azurite, err := testbed.StartAzurite(testbed.AzuriteOptions{})
	check(t, err)
	defer azurite.Close()
	proxy, err := azurite.NewProxy()
	check(t, err)
	defer proxy.Close()
	containers := make(chan string, 1)
	proxy.Inject(testbed.Rule{Times: 1, Do: testbed.Before(func(r *testbed.Request) { containers <- r.Container })})
	t.Setenv("AZURE_STORAGE_ACCOUNT", testbed.DevAccount.Name)
	t.Setenv("AZURE_STORAGE_ACCESS_KEY", testbed.DevAccount.Key)
	t.Setenv("AZURE_STORAGE_BLOB_ENDPOINT", proxy.Endpoint())
	check(t, run(t.Context(), []string{"--account", "-n1", "--scale=0.02", "-s", "floor", "-w", "small", "--out", t.TempDir()}, io.Discard, io.Discard))

	if proxy.Counts().Total(testbed.Get) == 0 {
		t.Fatal("nothing was read from the account")
	}
	store, err := testbed.OpenStore(azurite.Endpoint(), testbed.DevAccount, <-containers, nil)
	check(t, err)
	_, err = store.List(t.Context(), "")
	wantError(t, err, "ContainerNotFound")
}
