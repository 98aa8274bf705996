package tree

import (
	"context"
	"slices"
	"strings"
	"time"

	"blobfused/azure"
)

// maxLookupPages bounds how much of a listing a lookup searches or asks for.
const maxLookupPages = 20

// page is one step of a directory's listing. It is never changed once made.
type page struct {
	entries []Entry // by name
	held    []Entry // names whose prefix may yet come on the next page
	next    string
	at      time.Time
}

func byName(a, b Entry) int { return strings.Compare(a.Name, b.Name) }

func (p *page) find(name string) (int, bool) {
	return slices.BinarySearchFunc(p.entries, Entry{Name: name}, byName)
}

func (t *Tree) pageKey(prefix, marker string) string { return t.id + "\x01" + prefix + "\x00" + marker }

func (t *Tree) cachedPage(prefix, marker string) *page {
	if v, ok := t.memory.get(t.pageKey(prefix, marker)); ok {
		if p := v.(*page); t.fresh(p.at) && !t.changes.void(prefix, p.at) {
			return p
		}
	}
	return nil
}

func (t *Tree) rememberPage(prefix, marker string, p *page) {
	cost := int64(128)
	for _, e := range p.entries {
		cost += e.cost()
	}
	t.remember(t.pageKey(prefix, marker), p, cost)
}

// Created notes that a directory, which was missing at some time, is new and empty.
func (t *Tree) Created(prefix string, missingAt time.Time) {
	t.rememberPage(prefix, "", &page{at: missingAt})
}

// pages calls visit with the cached start of a listing until it returns true.
// It returns the last page that it saw.
func (t *Tree) pages(prefix string, visit func(*page) bool) (last *page, count int) {
	for marker := ""; count < maxLookupPages; marker = last.next {
		p := t.cachedPage(prefix, marker)
		if p == nil {
			break
		}
		if last, count = p, count+1; visit(p) || p.next == "" {
			break
		}
	}
	return last, count
}

// listed answers from a cached listing. Only a whole one shows that a name is missing.
func (t *Tree) listed(name string) (e Entry, known bool) {
	prefix, _ := Split(name)
	e = Entry{Name: name, At: time.Now()}
	last, _ := t.pages(prefix, func(p *page) bool {
		i, found := p.find(name)
		if found {
			e = p.entries[i]
		} else if p.at.Before(e.At) {
			e.At = p.at
		}
		return found
	})
	return e, e.Exists() || last != nil && last.next == ""
}

func (t *Tree) extendListing(ctx context.Context, prefix string) error {
	last, count := t.pages(prefix, func(*page) bool { return false })
	if count == maxLookupPages || last != nil && last.next == "" {
		return nil
	}
	_, err := t.pageAfter(ctx, prefix, last)
	return err
}

// pageAfter returns the first page of a listing, or the one after prev.
func (t *Tree) pageAfter(ctx context.Context, prefix string, prev *page) (*page, error) {
	if prev == nil {
		prev = &page{}
	}
	if p := t.cachedPage(prefix, prev.next); p != nil {
		return p, nil
	}
	at := time.Now()
	got, err := t.client.List(ctx, azure.Query{Prefix: prefix, Marker: prev.next})
	if err != nil {
		return nil, err
	}
	p := t.makePage(prefix, prev.held, got, at)
	t.rememberPage(prefix, prev.next, p)
	return p, nil
}

// makePage merges markers with prefixes, and leaves out what cannot be shown.
func (t *Tree) makePage(prefix string, held []Entry, got azure.Page, at time.Time) *page {
	all := append(make([]Entry, 0, len(held)+len(got.Blobs)+len(got.Prefixes)), held...)
	for _, b := range got.Blobs {
		all = append(all, Of(b, at))
	}
	for _, below := range got.Prefixes {
		all = append(all, Entry{Name: strings.TrimSuffix(below, "/"), Dir: true, At: at})
	}
	slices.SortStableFunc(all, byName)
	// The prefix "a/" is still to come if the page ends on "a" or on such as "a-b".
	var ends []string
	if n := len(got.Blobs); n > 0 {
		ends = append(ends, got.Blobs[n-1].Name)
	}
	if n := len(got.Prefixes); n > 0 {
		ends = append(ends, got.Prefixes[n-1])
	}
	undecided := func(e Entry) bool {
		return got.Next != "" && (len(ends) == 0 || slices.ContainsFunc(ends, func(end string) bool {
			rest, ok := strings.CutPrefix(end, e.Name)
			return ok && (rest == "" || rest[0] < '/')
		}))
	}
	p := &page{next: got.Next, at: at, entries: all[:0]}
	for i := 0; i < len(all); i++ {
		e := all[i]
		for ; i+1 < len(all) && all[i+1].Name == e.Name; i++ {
			e = e.withChildren()
		}
		segment := strings.TrimPrefix(e.Name, prefix)
		switch _, ok := azure.DecodeName(segment); {
		case segment == "" && e.Blob != nil, Reserved(segment): // "dir/" is a marker
		case !ok || strings.Contains(segment, "/"):
			if e.Blob == nil {
				e.Name += "/"
			}
			t.log.Warn("a blob's name cannot be shown as a path, so it is left out", "name", e.Name)
		case undecided(e):
			p.held = append(p.held, e)
		default:
			p.entries = append(p.entries, e)
		}
	}
	return p
}

// Cursor reads one directory, a page at a time.
type Cursor struct {
	tree   *Tree
	prefix string
	last   *page
	from   time.Time // of the oldest page
}

// List starts a listing.
func (t *Tree) List(prefix string) *Cursor { return &Cursor{tree: t, prefix: prefix, from: time.Now()} }

// Prefix is the directory being read.
func (c *Cursor) Prefix() string { return c.prefix }

// Next returns more entries, which the caller must not change, and must pass
// through Current. The last batch may repeat a name.
func (c *Cursor) Next(ctx context.Context) (entries []Entry, more bool, err error) {
	t := c.tree
	if c.last == nil {
		t.noteListing(ctx, c.prefix)
	}
	p, err := t.pageAfter(ctx, c.prefix, c.last)
	if err != nil {
		return nil, true, err
	}
	if c.last = p; p.at.Before(c.from) {
		c.from = p.at
	}
	if p.next != "" {
		return p.entries, true, nil
	}
	added := slices.DeleteFunc(t.changes.since(c.prefix, c.from), func(e Entry) bool {
		_, listed := p.find(e.Name)
		_, segment := Split(e.Name)
		return listed || Reserved(segment)
	})
	if len(added) == 0 {
		return p.entries, false, nil
	}
	entries = append(added, p.entries...)
	slices.SortFunc(entries, byName)
	return entries, false, nil
}

// Neighbours returns the cached page that lists a name, and the name's place in it.
func (t *Tree) Neighbours(name string) (entries []Entry, index int) {
	prefix, _ := Split(name)
	t.pages(prefix, func(p *page) bool {
		i, found := p.find(name)
		if found {
			entries, index = p.entries, i
		}
		return found
	})
	return entries, index
}

// Inhabited says whether anything is known to be left in a directory.
func (t *Tree) Inhabited(ctx context.Context, prefix string) (bool, error) {
	for c := t.List(prefix); ; {
		entries, more, err := c.Next(ctx)
		if err != nil {
			return false, err
		}
		for _, e := range slices.Backward(entries) { // a directory is emptied from its start
			if e, known := t.Current(e); e.Exists() && known {
				return true, nil
			}
		}
		if !more {
			return false, nil
		}
	}
}
