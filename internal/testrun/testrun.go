// Package testrun holds what the make targets tell every test: which tests
// this run leaves out, and which seed random tests use.
package testrun

import (
	"fmt"
	"os"
	"strconv"
	"testing"
)

// Integration marks a test that needs Azurite, a mount, root or a built binary.
// `make check` skips it. Call it from the helper that sets such a thing up, so
// that the helper's users need no mark of their own.
func Integration(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("an integration test: `make test` runs it")
	}
}

// SkipsSlow reports whether this run leaves out the slow tests, as a plain `make test` does.
func SkipsSlow() bool { return os.Getenv("BLOBFUSED_SLOW") == "0" }

// Slow marks an integration test that takes much CPU time: one at a large size, or one
// that drives a whole program such as git. CI runs them all.
func Slow(t testing.TB) {
	t.Helper()
	if SkipsSlow() {
		t.Skip("a slow test: `make test SLOW=1` runs it")
	}
}

const envSeed = "BLOBFUSED_SEED"

// RunSeed is 1, or the value of BLOBFUSED_SEED, which `make chaos` draws afresh.
// It is for TestMain; a test calls Seed.
func RunSeed() uint64 {
	text := os.Getenv(envSeed)
	if text == "" {
		return 1
	}
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		panic(fmt.Sprintf("%s must be a whole number, not %q", envSeed, text))
	}
	return seed
}

// Seed returns RunSeed, and prints it if the test fails.
func Seed(t testing.TB) uint64 {
	seed := RunSeed()
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("to make the same random choices again, set %s=%d", envSeed, seed)
		}
	})
	return seed
}
