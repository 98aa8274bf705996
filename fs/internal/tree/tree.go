// Package tree shows a container's flat names as directories. It knows nothing
// of FUSE.
//
// Names here are whole blob names, and a directory's prefix is its name and a
// slash. What is known of a name comes from three places, and the latest wins:
// a probe of that name, a listing of its directory, or a change made on this
// machine. The first two are cached in ristretto, which may drop them; changes
// are kept apart, and shared by the container's mounts.
package tree

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"blobfused/azure"
)

// Entry is what was known of one name at one time.
type Entry struct {
	Name string
	Blob *azure.Blob // nil if there is nothing, or a directory without a marker
	Dir  bool
	At   time.Time // it was true at this time, or later
}

// Exists says whether the name stands for anything.
func (e Entry) Exists() bool { return e.Dir || e.Blob != nil }

// Of returns the entry for a blob that was just written or read.
func Of(b *azure.Blob, at time.Time) Entry {
	return Entry{Name: b.Name, Blob: b, Dir: b.Meta.Attr().Mode&syscall.S_IFMT == syscall.S_IFDIR, At: at}
}

// Split returns the prefix of a name's directory, and its last segment.
func Split(name string) (prefix, segment string) {
	i := strings.LastIndexByte(name, '/') + 1
	return name[:i], name[i:]
}

// Reserved says whether a segment is one of our own blobs, which no mount shows.
func Reserved(segment string) bool { return segment == azure.LockName || segment == azure.RootName }

// Tree is one mount's view of the names under its prefix.
type Tree struct {
	client  *azure.Client
	changes *Changes
	memory  *Memory
	id      string
	root    string
	timeout time.Duration
	born    time.Time
	log     *slog.Logger

	mu     sync.Mutex // never held across a request
	probed map[string]probes
	walk   walk
}

// New returns the tree under the prefix root. Nothing that it says is older
// than timeout, or than the tree itself.
func New(client *azure.Client, changes *Changes, root string, timeout time.Duration, log *slog.Logger) *Tree {
	return &Tree{
		client: client, changes: changes, memory: changes.memory, root: root, timeout: timeout, born: time.Now(), log: log,
		id: strconv.FormatUint(changes.memory.trees.Add(1), 36),
	}
}

func (t *Tree) fresh(at time.Time) bool { return !at.Before(t.born) && time.Since(at) < t.timeout }

func (t *Tree) remember(key string, value any, cost int64) {
	if t.timeout > 0 {
		t.memory.set(key, value, cost, t.timeout)
	}
}

func (t *Tree) nameKey(name string) string { return t.id + "\x00" + name }

// Cached returns what is known of a name without a request.
func (t *Tree) Cached(name string) (Entry, bool) {
	best := Entry{Name: name}
	if v, ok := t.memory.get(t.nameKey(name)); ok {
		best = v.(Entry)
	}
	if e, ok := t.listed(name); ok && e.At.After(best.At) {
		best = e
	}
	best, known := t.changes.apply(best)
	return best, known && t.fresh(best.At)
}

// Current brings an entry up to date with this machine's changes. It returns
// false if they leave the attributes in doubt, and then an empty entry if even
// the name's existence is.
func (t *Tree) Current(e Entry) (Entry, bool) { return t.changes.apply(e) }

// Lookup returns what a name stands for, and whether storage was asked just now.
func (t *Tree) Lookup(ctx context.Context, name string) (e Entry, asked bool, err error) {
	if e, ok := t.Cached(name); ok {
		return e, false, nil
	}
	if t.worthListing(name) {
		prefix, _ := Split(name)
		if err := t.extendListing(ctx, prefix); err != nil {
			return e, false, err
		}
		if e, ok := t.Cached(name); ok {
			return e, true, nil
		}
	}
	if e, err = t.probe(ctx, name); err != nil {
		return e, false, err
	}
	t.remember(t.nameKey(name), e, e.cost())
	if latest, known := t.changes.apply(e); known {
		e = latest
	}
	return e, true, nil
}

// probes counts the names of one directory that each cost a request.
type probes struct {
	count int
	last  string
	at    time.Time
}

// worthListing says whether so many names were probed in this one's directory
// that a page of its listing is the cheaper way on.
func (t *Tree) worthListing(name string) bool {
	const first, then, maxDirs = 3, 50, 1024
	prefix, segment := Split(name)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.probed == nil || len(t.probed) > maxDirs {
		t.probed = map[string]probes{}
	}
	p := t.probed[prefix]
	if !t.fresh(p.at) {
		p = probes{at: time.Now()}
	}
	if p.last == segment {
		return false
	}
	p.count, p.last = p.count+1, segment
	t.probed[prefix] = p
	return p.count%then == first
}

// probe asks about one name. One request finds both the blob and anything below
// it, unless many names such as "name.1" sort between the two.
func (t *Tree) probe(ctx context.Context, name string) (Entry, error) {
	e := Entry{Name: name, At: time.Now()}
	for q := (azure.Query{Prefix: name, Flat: true, Max: 8}); ; {
		page, err := t.client.List(ctx, q)
		if err != nil {
			return e, err
		}
		passed := page.Next == ""
		for _, b := range page.Blobs {
			switch rest := strings.TrimPrefix(b.Name, name); {
			case rest == "":
				e = Of(b, e.At)
			case rest[0] == '/':
				return e.withChildren(), nil
			case rest[0] > '/':
				passed = true
			}
		}
		if passed || e.Dir {
			return e, nil
		}
		if q.Marker = page.Next; len(page.Blobs) > 0 {
			q = azure.Query{Prefix: name + "/", Flat: true, Max: 1}
		}
	}
}

// withChildren returns e given that there are blobs below it: a directory hides
// a file of the same name.
func (e Entry) withChildren() Entry {
	if !e.Dir {
		e.Blob, e.Dir = nil, true
	}
	return e
}
