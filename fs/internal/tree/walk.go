package tree

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"blobfused/azure"
)

const (
	// walkAfter is how many directories of one tree are listed before the rest are expected.
	walkAfter = 3
	// maxSweptDir is the size from which a directory is left to its own listing.
	maxSweptDir = 5000
)

// walk watches listings for a program that is walking a tree. Tree.mu guards it.
type walk struct {
	recent []string // the last directories that cost a request
	at     time.Time
	sweep  *sweep // nil while someone advances it
	busy   bool
}

// sweep is a flat listing of a tree, which yields the listing of each directory
// in it. The names below one directory come together, so one is complete as
// soon as a name from outside it appears.
type sweep struct {
	root, marker string
	done         bool
	last         string
	open         map[string]*swept // by prefix: the directories that hold last
}

type swept struct {
	azure.Page
	at    time.Time
	large bool
}

// noteListing is told of each listing as it starts. During a walk it fetches one
// page of the sweep for each directory that is not cached, so that the walk
// costs at most twice the requests, and usually a small part of them.
func (t *Tree) noteListing(ctx context.Context, prefix string) {
	if t.timeout == 0 || t.cachedPage(prefix, "") != nil {
		return
	}
	s := t.takeSweep(prefix)
	if s == nil {
		return
	}
	at := time.Now()
	got, err := t.client.List(ctx, azure.Query{Prefix: s.root, Marker: s.marker, Flat: true})
	if s.marker, s.done = got.Next, got.Next == ""; err == nil { // else the real listing reports it
		t.absorb(s, got.Blobs, at)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.walk.sweep, t.walk.busy = s, false
}

func (t *Tree) takeSweep(prefix string) *sweep {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := &t.walk
	if w.busy {
		return nil
	}
	if time.Since(w.at) > min(2*time.Second, t.timeout) { // a person browsing is slower
		w.recent, w.sweep = nil, nil
	}
	w.at = time.Now()
	if !slices.Contains(w.recent, prefix) {
		w.recent = append(w.recent[max(0, len(w.recent)-16):], prefix)
	}
	s := w.sweep
	if s == nil || !strings.HasPrefix(prefix, s.root) {
		root, inside := prefix, 0
		for _, dir := range w.recent {
			if strings.HasPrefix(root, dir) {
				root = dir
			}
		}
		for _, dir := range w.recent {
			if strings.HasPrefix(dir, root) {
				inside++
			}
		}
		if inside < walkAfter {
			return nil
		}
		s = &sweep{root: root, open: map[string]*swept{}}
	}
	if s.done || prefix < s.last {
		return nil
	}
	w.sweep, w.busy = nil, true
	return s
}

// absorb files one page's blobs under their directories.
func (t *Tree) absorb(s *sweep, blobs []*azure.Blob, at time.Time) {
	// A marker with nothing below it is an empty directory, once its prefix is passed.
	passed := func(prefix, name string) bool {
		rest, near := strings.CutPrefix(name, strings.TrimSuffix(prefix, "/"))
		return prefix != s.root && (!near || rest != "" && rest[0] > '/')
	}
	enter := func(prefix string) *swept {
		if s.open[prefix] == nil {
			s.open[prefix] = &swept{at: at}
		}
		return s.open[prefix]
	}
	for _, b := range blobs {
		maps.DeleteFunc(s.open, func(prefix string, d *swept) bool {
			if !passed(prefix, b.Name) {
				return false
			}
			t.keepSwept(prefix, d)
			return true
		})
		for prefix := s.root; ; {
			d := enter(prefix)
			i := strings.IndexByte(b.Name[len(prefix):], '/')
			if d.large = d.large || len(d.Blobs)+len(d.Prefixes) >= maxSweptDir; d.large {
				d.Page = azure.Page{}
			}
			if i < 0 {
				d.Blobs = append(d.Blobs, b)
				break
			}
			if prefix = b.Name[:len(prefix)+i+1]; !strings.HasPrefix(s.last, prefix) {
				d.Prefixes = append(d.Prefixes, prefix)
			}
		}
		if Of(b, at).Dir {
			enter(b.Name + "/")
		}
		s.last = b.Name
	}
	if s.done {
		for prefix, d := range s.open {
			t.keepSwept(prefix, d)
		}
		s.open = nil
	}
}

func (t *Tree) keepSwept(prefix string, d *swept) {
	if !d.large {
		t.rememberPage(prefix, "", t.makePage(prefix, nil, d.Page, d.at))
	}
}
