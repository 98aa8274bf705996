package test

// The requests and bytes behind each workload of the benchmark, and behind others
// like it. Every test checks the data too: a budget is easy to meet otherwise.

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"blobfused/internal/testbed"
)

// budget is the most requests of each kind. A kind left out allows none.
type budget map[testbed.Kind]int

// spend runs work, and returns the traffic that it caused, speculation that
// outlasts it included.
func (b *Bed) spend(work func()) testbed.Counts {
	b.t.Helper()
	settle := func() {
		before := -1
		eventually(b.t, patience, "requests to end", func() bool {
			time.Sleep(150 * time.Millisecond)
			now := b.Proxy.Counts().Total()
			quiet := now == before && b.Proxy.InFlight() == 0
			before = now
			return quiet
		})
	}
	settle()
	b.Proxy.Reset()
	work()
	settle()
	return b.Proxy.Counts()
}

func wantWithin(t *testing.T, got testbed.Counts, limits budget) {
	t.Helper()
	t.Logf("%v; %d bytes down, %d up; %d at once", got.Requests, got.Down, got.Up, got.Peak)
	for kind, n := range got.Requests {
		wantAtMost(t, string(kind)+" requests", n, limits[kind])
	}
}

// listingBytes allows for the listings that are counted along with the data.
const listingBytes = 16 * kib

// filesIn makes n files of one size, each with its own bytes.
func filesIn(dir string, n, size int) map[string]string {
	files := map[string]string{}
	for i := range n {
		name := fmt.Sprintf("%s/file%04d", dir, i)
		files[name] = strings.Repeat(name, size/len(name)+1)[:size]
	}
	return files
}

func namesOf(files map[string]string) []string { return slices.Sorted(maps.Keys(files)) }

// slowLink makes requests that are sent together overlap in the proxy.
var slowLink = testbed.Link{Latency: 50 * time.Millisecond}
