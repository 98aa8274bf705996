package test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"golang.org/x/sys/unix"

	"blobfused/internal/testbed"
	"blobfused/internal/testrun"
)

func TestEditSendsOnlyWhatChanged(t *testing.T) {
	testrun.Slow(t)
	data := noise(1, 40*mib+123)
	b := newBed(t)
	raw, ctx := b.Store.Raw, t.Context()
	b.Store.Put("one-put", data)
	check(t, raw.PutBlocks(ctx, "odd-blocks", []byte(data), 16, 3*mib+17, 1, 700*kib, 9*mib))
	check(t, raw.PutBlocks(ctx, "long-ids", []byte(data), 48, 4*mib))
	check(t, raw.PutBlocks(ctx, "one-block", []byte(data), 5, len(data)))
	headers := blob.HTTPHeaders{
		BlobContentType: new("application/x-radar"), BlobContentLanguage: new("nl"), BlobContentEncoding: new("identity"),
		BlobCacheControl: new("max-age=60"), BlobContentDisposition: new("attachment"),
	}
	m := b.Mount()
	for _, name := range b.Store.Names() {
		client := raw.Client.NewBlobClient(name)
		_, err := client.SetHTTPHeaders(ctx, headers, nil)
		check(t, err)
		_, err = client.SetMetadata(ctx, map[string]*string{"Station": new("north")}, nil)
		check(t, err)

		want := data
		for _, step := range []struct {
			what string
			edit func(*File)
		}{
			{"append", func(f *File) { f.WriteAt(int64(len(want)), "line\n"); want += "line\n" }},
			{"patch", func(f *File) { f.WriteAt(20*mib-2, "patch"); want = patch(want, 20*mib-2, "patch") }},
			{"shorten", func(f *File) { f.Truncate(33*mib + 1); want = want[:33*mib+1] }},
		} {
			m.Proxy.Reset()
			f := m.Open(name, os.O_RDWR)
			step.edit(f)
			f.Close()
			counts := m.Proxy.Counts()
			wantAtMost(t, name+": bytes moved to "+step.what, counts.Up+counts.Down, 2*mib)
			b.Store.WantBlob(name, want)
		}
		stored := b.Store.Stat(name)
		wantEqual(t, name+": content headers", stored.Headers, headers)
		wantEqual(t, name+": metadata", stored.Meta["station"], "north")
	}
}

func TestSmallEditKeepsHeadersAndMetadata(t *testing.T) {
	b := newBed(t)
	headers := &blob.HTTPHeaders{BlobContentType: new("text/x-own"), BlobCacheControl: new("no-cache")}
	check(t, b.Store.Raw.PutWithHeaders(t.Context(), "a.json", []byte("old"), map[string]string{"team": "radar"}, headers))
	m := b.Mount()
	for _, script := range []string{`echo more >>a.json`, `echo new >a.json`, `truncate -s 1 a.json`, `chmod 600 a.json`, `mv a.json b; mv b a.json`} {
		m.Sh(script)
		stored := b.Store.Stat("a.json")
		wantEqual(t, "after "+script, []string{*stored.Headers.BlobContentType, *stored.Headers.BlobCacheControl, stored.Meta["team"]},
			[]string{"text/x-own", "no-cache", "radar"})
	}
}

func TestNewFileGetsContentTypeFromItsExtension(t *testing.T) {
	m := mountEmpty(t)
	for name, want := range map[string]string{"a.json": "application/json", "b.PNG": "image/png", "c.unheard": "application/octet-stream"} {
		m.Write(name, "text")
		wantEqual(t, name, *m.Store.Stat(name).Headers.BlobContentType, want)
	}
}

func TestGzipEncodedBlobReadsAsStored(t *testing.T) {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := io.WriteString(w, zeros(mib))
	check(t, err)
	check(t, w.Close())
	b := newBed(t)
	check(t, b.Store.Raw.PutWithHeaders(t.Context(), "packed", packed.Bytes(), nil, &blob.HTTPHeaders{BlobContentEncoding: new("gzip")}))
	b.Mount().WantFile("packed", packed.String())
}

func TestHolesReadAsZeros(t *testing.T) {
	m := mountEmpty(t)
	m.Write("dense", noise(1, 20*mib)) // leaves its bytes in every pooled buffer
	want := patch(patch("", 100, "head"), 19*mib, "tail")
	f := m.Create("sparse")
	f.WriteAt(19*mib, "tail")
	f.WriteAt(100, "head")
	wantText(t, "the open file", f.ReadAll(), want)
	f.Close()
	m.Store.WantBlob("sparse", want)

	// Bytes that were cut off do not return when the file grows again.
	f = m.Open("dense", os.O_RDWR)
	f.Truncate(1000)
	f.Truncate(10 * mib)
	want = noise(1, 1000) + zeros(10*mib-1000)
	wantText(t, "the regrown file", f.ReadAll(), want)
	f.Close()
	m.Store.WantBlob("dense", want)
}

func TestHugeSparseFileCostsLittle(t *testing.T) {
	testrun.Slow(t)
	m := newPlainBed(t).Mount()
	// The second is past what 50,000 blocks of 8 MiB can hold.
	for name, size := range map[string]int64{"100G": 100 * gib, "500G": 500 * gib} {
		m.Proxy.Reset()
		m.Sh(`truncate -s "$1" "$1"`, name)
		f := m.Open(name, os.O_RDWR)
		f.WriteAt(size-3, "end")
		wantText(t, "a hole", f.ReadAt(size/2, 4096), zeros(4096))
		f.Close()
		wantAtMost(t, name+": bytes uploaded", m.Proxy.Counts().Up, 40*mib)
		wantEqual(t, "the stored size", m.Store.Stat(name).Size, size)
		end, err := m.Store.Raw.Open(t.Context(), name, size-10, 10)
		check(t, err)
		wantSameStream(t, "the stored end", end, bytes.NewReader([]byte(zeros(7)+"end")))
		check(t, end.Close())
	}
	wantAtMost(t, "peak memory", m.Supervisor.Memory("VmHWM"), 150*mib)
	wantAtMost(t, "disk in use", diskUsage(t, m.Supervisor.Dir).bytes, 64*mib)
}

func TestFileCannotOutgrowTheService(t *testing.T) {
	m := mountEmpty(t)
	const limit = 50_000 * 4000 * mib
	f := m.Create("file")
	wantErr(t, "truncate", f.Raw.Truncate(limit+1), unix.EFBIG)
	_, err := f.Raw.WriteAt([]byte("x"), limit)
	wantErr(t, "write", err, unix.EFBIG)
}

func TestFallocate(t *testing.T) {
	data := noise(1, mib)
	m := mountWith(t, map[string]string{"file": data})
	f := m.Open("file", os.O_RDWR)
	check(t, unix.Fallocate(f.FD(), 0, 0, 2*mib))
	check(t, unix.Fallocate(f.FD(), unix.FALLOC_FL_KEEP_SIZE, 0, 3*mib))
	want := data + zeros(mib)
	for off, mode := range map[int]uint32{1000: unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE, 50_000: unix.FALLOC_FL_ZERO_RANGE} {
		check(t, unix.Fallocate(f.FD(), mode, int64(off), 10_000))
		want = patch(want, off, zeros(10_000))
	}
	wantText(t, "the open file", f.ReadAll(), want)
	f.Close()
	m.Store.WantBlob("file", want)
}

func TestBlocksGoUpWhileTheFileIsBeingWritten(t *testing.T) {
	m := mountWith(t, map[string]string{"file": "old"})
	gate := testbed.NewGate()
	held := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.PutBlock}, Do: gate.Hold})
	data := noise(1, 33*mib)
	f := m.Create("file")
	f.Write(data)
	eventually(t, patience, "three blocks in flight at once", func() bool { return held.Hits()-held.Ended() >= 3 })
	gate.Open()
	m.Store.WantBlob("file", "old")
	f.Close()
	m.Store.WantBlob("file", data)
}

func TestFsyncsGoOnWhenTheBlockListIsFull(t *testing.T) {
	const count, size = 50_000, 200
	want := noise(1, count*size)
	m := mountWith(t, map[string]string{"log": want})
	// Azurite would take minutes to commit so many blocks, so the proxy claims them.
	full := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.GetBlockList}, Times: 1, Do: func(w http.ResponseWriter, r *testbed.Request, next http.Handler) {
		reply := httptest.NewRecorder()
		next.ServeHTTP(reply, r.Request)
		maps.Copy(w.Header(), reply.Header())
		w.Header().Del("Content-Length")
		block := fmt.Sprintf("<Block><Name>%s</Name><Size>%d</Size></Block>", base64.StdEncoding.EncodeToString(make([]byte, 16)), size)
		_, _ = io.WriteString(w, "<BlockList><CommittedBlocks>"+strings.Repeat(block, count)+"</CommittedBlocks></BlockList>")
	}})
	f := m.Open("log", os.O_WRONLY|os.O_APPEND)
	for range 10 {
		f.Write("line\n")
		f.Sync()
		want += "line\n"
	}
	wantEqual(t, "full lists seen", full.Hits(), 1)
	m.Store.WantBlob("log", want)
	sizes, err := m.Store.Raw.BlockSizes(t.Context(), "log")
	check(t, err)
	wantAtMost(t, "blocks", len(sizes), 100)
}

func TestStagedBlocksHaveRandomIDsOfSixteenBytes(t *testing.T) {
	m := mountEmpty(t)
	ids := make(chan string, 100)
	m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.PutBlock}, Do: testbed.Before(func(r *testbed.Request) { ids <- r.URL.Query().Get("blockid") })})
	m.Write("file", noise(1, 17*mib))
	m.Write("file", noise(1, 17*mib))
	seen := map[string]bool{}
	for len(ids) > 0 {
		id := <-ids
		if raw, err := base64.StdEncoding.DecodeString(id); err != nil || len(raw) != 16 || seen[id] {
			t.Errorf("block ID %q is malformed or was used before", id)
		}
		seen[id] = true
	}
	if len(seen) < 4 {
		t.Errorf("only %d blocks were staged", len(seen))
	}
}

func TestLostBlocksAreStagedAgain(t *testing.T) {
	data := noise(1, 17*mib)
	for name, lose := range map[string]func(*Mount){
		"they expire": func(m *Mount) { m.Service.LoseStagedBlocks() },
		"another writer commits": func(m *Mount) {
			check(m.t, m.Store.Raw.PutBlocks(m.t.Context(), "file", []byte("theirs"), 16, 3))
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := mountWith(t, map[string]string{"file": "old"})
			staged := m.Proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.PutBlock}, Do: testbed.Pass})
			f := m.Create("file")
			f.Write(data)
			eventually(t, patience, "two staged blocks", func() bool { return staged.Ended() >= 2 })
			lose(m)
			f.Close()
			m.Store.WantBlob("file", data)
		})
	}
}

func TestForeignBlockIDsDoNotStopAWrite(t *testing.T) {
	m := mountEmpty(t)
	_, err := m.Store.Raw.Stage(t.Context(), "abandoned", []byte("left by another tool"), 36)
	check(t, err)
	check(t, m.Store.Raw.PutBlocks(t.Context(), "committed", []byte("theirs"), 7, 3))
	data := noise(1, 17*mib)
	m.Write("abandoned", data)
	m.Write("committed", data)
	m.Store.WantBlobs(map[string]string{"abandoned": data, "committed": data})
}
