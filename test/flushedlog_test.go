package test

// A reader on one machine follows a log that a job holds open on another.

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"blobfused/internal/origin"
	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

func TestTailFollowsALogThatIsHeldOpenElsewhere(t *testing.T) {
	b, want := newBed(t), "first\n"
	writer := b.Elsewhere().Mount("--flush-interval=0.5")
	log := writer.Open("log", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	log.Write(want)
	b.Store.AwaitBlob(patience, "log", want)
	p := startTail(t, b.Mount("-oro", shortTimeout), "-f", "log", want)
	// The log is first stored whole, and then in blocks.
	for i, size := range []int{10, 100 * kib, 10, 2 * mib, 10} {
		lines := logLines(size) + fmt.Sprintf("end of part %d\n", i)
		log.Write(lines)
		began := time.Now()
		want += lines
		eventually(t, patience, "the next part", func() bool { return len(p.Stdout()) >= len(want) })
		t.Logf("%d bytes showed after %v", len(lines), time.Since(began).Round(time.Millisecond))
	}
	wantText(t, "the output", p.Stdout(), want)
}

// mountOrigin mounts a container of the origin under a supervisor of its own.
func mountOrigin(t *testing.T, o *origin.Origin, container string, flags ...string) string {
	t.Helper()
	s, dir := newSupervisor(t), tempDir(t)
	s.Binary = plainBinary(t)
	s.Start()
	c := s.Command(append([]string{"mount", dir, "--container-name=" + container, "--ca-cert-file=" + o.CAFile}, flags...)...)
	c.Env = append(c.Env,
		"AZURE_STORAGE_ACCOUNT="+testbed.DevAccount.Name,
		"AZURE_STORAGE_ACCESS_KEY="+testbed.DevAccount.Key,
		"AZURE_STORAGE_BLOB_ENDPOINT="+o.Endpoint())
	c.Must(t)
	return dir
}

// A blob has at most 50,000 blocks, so the long form cannot pass without merges.
// The log starts too large for its bytes to be compared, which leaves the follower
// only the lineage of its blocks.
func TestFollowerSurvivesTheMergingOfBlocks(t *testing.T) {
	testrun.Slow(t)
	const start, mergeAt = 65 * mib, 1100
	flushes := sized(mergeAt+50, 60_000)
	o, err := origin.Start()
	check(t, err)
	t.Cleanup(o.Close)
	o.Add("logs")
	writer := mountOrigin(t, o, "logs", "--flush-interval=0.001")
	reader := mountOrigin(t, o, "logs", "-oro", "--file-cache-timeout-in-seconds=0")

	log, err := os.OpenFile(writer+"/log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	check(t, err)
	t.Cleanup(func() { _ = log.Close() })
	_, err = io.CopyBuffer(struct{ io.Writer }{log}, origin.NewFile("log", start).Section(0, start), make([]byte, 4*mib))
	check(t, err)
	want := &strings.Builder{}
	want.WriteString("first\n")
	_, err = log.WriteString("\n" + want.String())
	check(t, err)
	check(t, log.Sync())
	p := startTail(t, &Mount{Dir: reader}, "-f", "log", want.String())

	o.Reset()
	began := time.Now()
	for i := range flushes {
		_, err := fmt.Fprintf(io.MultiWriter(log, want), "line %d\n", i)
		check(t, err)
		for deadline := time.Now().Add(patience); o.Counts().Total(testbed.Commit) <= i; time.Sleep(200 * time.Microsecond) {
			if time.Now().After(deadline) {
				t.Fatalf("flush %d never came", i)
			}
		}
	}
	awaitOutput(t, p, fmt.Sprintf("line %d\n", flushes-1))
	wantText(t, "the output", p.Stdout(), want.String())
	wantEqual(t, "the complaints", p.Stderr(), "")
	check(t, log.Close())

	store, err := o.Store("logs")
	check(t, err)
	blocks, err := store.BlockSizes(t.Context(), "log")
	check(t, err)
	wantAtMost(t, "the blocks", len(blocks), mergeAt)
	body, err := store.Open(t.Context(), "log", start+1, int64(want.Len()))
	check(t, err)
	defer func() { _ = body.Close() }()
	wantSameStream(t, "the stored lines", body, strings.NewReader(want.String()))
	counts := o.Counts()
	t.Logf("%d flushes in %v left %d blocks: %v; %d bytes up, %d down", flushes, time.Since(began), len(blocks), counts.Requests, counts.Up, counts.Down)
}
