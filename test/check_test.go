package test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

// patience bounds a wait for something that should happen soon, on a busy machine.
const patience = 30 * time.Second

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantErr fails the test unless err is one of the wanted errors.
func wantErr(t testing.TB, what string, err error, wanted ...error) {
	t.Helper()
	for _, want := range wanted {
		if errors.Is(err, want) {
			return
		}
	}
	t.Fatalf("%s: got %v, want %v", what, err, wanted)
}

func wantEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %s, want %s", what, brief(got), brief(want))
	}
}

func wantAtMost[T int | int64 | time.Duration](t testing.TB, what string, got, limit T) {
	t.Helper()
	if got > limit {
		t.Errorf("%s: got %v, want at most %v", what, got, limit)
	}
}

// wantText compares contents, and says where they first differ.
func wantText(t testing.TB, what, got, want string) {
	t.Helper()
	if got == want {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	t.Fatalf("%s: got %d bytes, want %d; from byte %d, got %.40q, want %.40q", what, len(got), len(want), i, got[i:], want[i:])
}

// wantSameStream compares contents that are too large to hold.
func wantSameStream(t testing.TB, what string, got, want io.Reader) {
	t.Helper()
	a, b := make([]byte, mib), make([]byte, mib)
	for off := 0; ; off += mib {
		n, err := io.ReadFull(got, a)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatalf("%s at byte %d: %v", what, off+n, err)
		}
		if wanted, _ := io.ReadFull(want, b); !bytes.Equal(a[:n], b[:wanted]) {
			wantText(t, fmt.Sprintf("%s, in MiB %d", what, off/mib), string(a[:n]), string(b[:wanted]))
		}
		if err != nil {
			return
		}
	}
}

func brief(v any) string {
	text := fmt.Sprintf("%#v", v)
	if len(text) > 1000 {
		return text[:1000] + "..."
	}
	return text
}

// eventually fails the test unless done becomes true within the limit.
func eventually(t testing.TB, limit time.Duration, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		late := time.Now().After(deadline)
		if done() {
			return
		}
		if late {
			t.Fatalf("waited %v for %s", limit, what)
		}
		time.Sleep(pause)
	}
}

// noiseStream is size bytes that depend on the seed alone.
func noiseStream(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

func noise(seed byte, size int) string {
	var text strings.Builder
	text.Grow(size)
	_, _ = io.Copy(&text, noiseStream(seed, int64(size))) // neither side fails
	return text.String()
}

// tempDir is a new folder with a short path, which other users may enter. It is
// removed after the test's process has ended and its mounts are gone.
func tempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "")
	check(t, err)
	check(t, os.Chmod(dir, 0o755))
	return dir
}

func needRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("this test must run as root")
	}
}
