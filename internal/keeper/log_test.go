package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/coreos/go-systemd/v22/journal"

	"blobfused/internal/config"
)

func TestLogFileIsBounded(t *testing.T) {
	file := &logFile{path: filepath.Join(t.TempDir(), logName), limit: 100}
	if err := file.open(); err != nil {
		t.Fatal(err)
	}
	for i := range 1005 {
		fmt.Fprintf(file, "line %04d\n", i)
	}
	current, _ := os.ReadFile(file.path)
	previous, _ := os.ReadFile(file.path + ".1")
	all, _ := filepath.Glob(file.path + "*")
	if len(all) != 2 || len(previous) != 100 || len(current) != 50 ||
		!bytes.HasPrefix(previous, []byte("line 0990")) || !bytes.HasSuffix(current, []byte("line 1004\n")) {
		t.Errorf("the files %q hold %q and %q", all, previous, current)
	}
}

func TestJournaldGetsFieldsAndOneLine(t *testing.T) {
	var got []string
	log := slog.New(&journalHandler{level: slog.LevelInfo, send: func(message string, p journal.Priority, fields map[string]string) error {
		got = append(got, fmt.Sprint(p, " ", message, " ", fields))
		return nil
	}})
	log.Debug("hidden")
	log.With("mount", "/a\nb").WithGroup("http").Warn("failed", "request-id", "r1")
	want := `4 failed mount="/a\nb" http.request-id=r1 ` + "map[BLOBFUSED_HTTP_REQUEST_ID:r1 BLOBFUSED_MOUNT:/a\nb SYSLOG_IDENTIFIER:blobfused]"
	if len(got) != 1 || got[0] != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRelayKeepsRecordsAndExplainsACrash(t *testing.T) {
	var stderr, out bytes.Buffer
	worker := WorkerLog(&stderr, "debug")
	worker.Debug("read", "name", "a\nb", "took", time.Second, "size", int64(1)<<60, "error", errors.New("no"),
		"credential", config.Credential{Kind: "key", Key: "secret"})
	stderr.WriteString("noise\npanic: boom\n\n" + strings.Repeat("frame\n", 1000))

	var r relay
	r.copy(&stderr, slog.New(slog.NewTextHandler(&out, nil)))
	want := `level=DEBUG msg=read name="a\nb" took=1s size=1152921504606846976 error=no credential=key` + "\n"
	if !strings.Contains(out.String(), want) {
		t.Errorf("the log lacks %q:\n%.500s", want, &out)
	}
	if n := strings.Count(out.String(), "worker output"); n != maxStrayLines || r.summary != "panic: boom" {
		t.Errorf("got %d stray lines, and the summary %q", n, r.summary)
	}
}

func FuzzRelay(f *testing.F) {
	f.Add("text", "key", "value")
	f.Add(`{"level":"INFO"`, "level", "\x00\n")
	f.Add(`{"level":7,"msg":{}}`, "msg", "\xff")
	f.Fuzz(func(t *testing.T, message, key, value string) {
		parseRecord([]byte(message))
		var line bytes.Buffer
		WorkerLog(&line, "").Warn(message, key, value)
		record, ok := parseRecord(line.Bytes())
		if !ok || record.Level != slog.LevelWarn || record.Message != string([]rune(message)) || record.NumAttrs() != 1 {
			t.Errorf("%q became %+v", &line, record)
		}
	})
}
