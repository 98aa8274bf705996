package tree

import (
	"context"
	"slices"
	"strings"
	"time"

	"blobfused/azure"
)

const (
	// maxLookupPages bounds how much of a listing is fetched for lookups alone,
	// when it has only memory to stay in.
	maxLookupPages = 20
	// outageLife is how long Options.KeepListings keeps them.
	outageLife = 24 * time.Hour
)

// page is the answer to one list request.
type page struct {
	outline
	entries []Entry // by name
}

// outline is what is known of a page without its entries.
type outline struct {
	marker, next string
	at           time.Time // when it was asked for
	first, last  string    // the range of its names; empty if it has none
	held         []Entry   // names whose prefix may yet come on the next page
	count        int       // of its entries, once it is packed
	chunks       []chunk   // in a listing, only if the entryStore has them
}

// cost is about the memory that an outline takes.
func (o *outline) cost() int64 {
	return int64(168 + len(o.next) + 2*len(o.last) + len(o.chunks)*(32+len(o.last)) + 512*len(o.held))
}

// listing is the pages of a directory from its start, as far as they were fetched.
type listing []outline

func (l listing) complete() bool { return len(l) > 0 && l[len(l)-1].next == "" }

// large says whether the directory is known to take more than one page.
func (l listing) large() bool { return len(l) > 0 && l[0].next != "" }

func (o *outline) spans(name string) bool { return o.first <= name && name <= o.last }

func byName(a, b Entry) int { return strings.Compare(a.Name, b.Name) }

func find(entries []Entry, name string) (int, bool) {
	return slices.BinarySearchFunc(entries, Entry{Name: name}, byName)
}

// listing returns what is remembered of a directory, of any age.
func (t *Tree) listing(prefix string) listing {
	l := get[listing](t.memory.small, t.key(keyListing, prefix))
	if len(l) == 0 || t.changes.void(prefix, l[0].at) {
		return nil
	}
	return l
}

func (t *Tree) listingLife() time.Duration {
	if t.o.KeepListings && t.o.Timeout > 0 {
		return max(t.o.Timeout, outageLife)
	}
	return t.o.Timeout
}

// extend remembers p as the page that follows l, and returns the longer listing.
func (t *Tree) extend(prefix string, l listing, p page) listing {
	l = append(l, t.keep(prefix, p))
	if other := t.listing(prefix); other != nil && other[0].at.After(l[0].at) {
		return l // another reader has started since
	}
	var cost int64
	for i := range l {
		cost += l[i].cost()
	}
	t.memory.small.set(t.key(keyListing, prefix), slices.Clip(l), cost, t.listingLife())
	return l
}

func (t *Tree) pageKey(prefix, marker string) string { return t.key(keyPage, prefix+"\x00"+marker) }

// keep remembers a page's entries, and returns the outline that finds them.
func (t *Tree) keep(prefix string, p page) outline {
	k := pack(p)
	t.keepInMemory(prefix, k)
	o := k.outline
	o.chunks = t.disk.put(k)
	return o
}

func (t *Tree) keepInMemory(prefix string, p *packed) {
	t.memory.pages.set(t.pageKey(prefix, p.marker), p, p.cost(), t.listingLife())
}

// inMemory returns an outline's page, or a later one that covers the same names.
func (t *Tree) inMemory(prefix string, o *outline) *packed {
	if o.last == "" {
		return &packed{outline: *o}
	}
	p := get[*packed](t.memory.pages, t.pageKey(prefix, o.marker))
	if p == nil || p.next != o.next || p.at.Before(o.at) || len(p.held) != len(o.held) {
		return nil
	}
	return p
}

// load returns an outline's page from memory or the entryStore, or nil.
func (t *Tree) load(prefix string, o *outline) *packed {
	p := t.inMemory(prefix, o)
	if p == nil {
		if p = t.disk.get(o); p != nil {
			t.keepInMemory(prefix, p)
		}
	}
	return p
}

// named returns a page's entry for a name, or an empty one. ok is false if the page is lost.
func (t *Tree) named(prefix string, o *outline, name string) (e Entry, ok bool) {
	if p := t.inMemory(prefix, o); p != nil {
		return p.named(name), true
	}
	chunk, inOrder := t.disk.locate(o.chunks, name)
	if chunk == nil {
		return e, false
	}
	if !inOrder {
		return t.disk.named(*chunk, name, o.at)
	}
	if p := t.load(prefix, o); p != nil { // the rest is about to be wanted, by Neighbours too
		return p.named(name), true
	}
	return e, false
}

// Created notes that a directory, which was missing at some time, is new and empty.
func (t *Tree) Created(prefix string, missingAt time.Time) {
	if t.within(missingAt, t.o.Timeout) {
		t.extend(prefix, nil, page{outline: outline{at: missingAt}})
	}
}

// listed answers from a listing. Only a whole one shows that a name was missing.
func (t *Tree) listed(name string) (e Entry, known bool) {
	prefix, _ := Split(name)
	l := t.listing(prefix)
	known = l.complete()
	for i := range l {
		if !l[i].spans(name) {
			continue
		}
		e, ok := t.named(prefix, &l[i], name)
		if e.Exists() {
			return e, true
		}
		known = known && ok
	}
	if !known {
		return Entry{}, false
	}
	return Entry{Name: name, At: l[0].at}, true
}

// listToward fetches the page that is likeliest to answer for a name.
func (t *Tree) listToward(ctx context.Context, name string) error {
	prefix, _ := Split(name)
	l := t.listing(prefix)
	if !l.large() || !t.within(l[0].at, t.o.Timeout) {
		l = nil
	}
	for i := range l {
		if !l[i].spans(name) {
			continue
		}
		if _, ok := t.named(prefix, &l[i], name); !ok { // the cache has lost it
			p, err := t.fetch(ctx, prefix, l[:i].end())
			if err == nil {
				t.keep(prefix, p)
			}
			return err
		}
	}
	if l.complete() || len(l) >= maxLookupPages && t.o.Records == nil {
		return nil
	}
	p, err := t.fetch(ctx, prefix, l.end())
	if err == nil {
		t.extend(prefix, l, p)
	}
	return err
}

// end returns the last page's outline, or for none one that leads to the first.
func (l listing) end() outline {
	if len(l) == 0 {
		return outline{}
	}
	return l[len(l)-1]
}

// fetch asks for the page after another.
func (t *Tree) fetch(ctx context.Context, prefix string, after outline) (page, error) {
	at := t.now()
	got, err := t.storage.List(ctx, azure.Query{Prefix: prefix, Marker: after.next})
	if err != nil {
		return page{}, err
	}
	p := t.makePage(prefix, after.held, got, at)
	p.marker = after.next
	return p, nil
}

// makePage merges markers with prefixes, and leaves out what cannot be shown.
func (t *Tree) makePage(prefix string, held []Entry, got azure.Page, at time.Time) page {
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
	p := page{outline: outline{next: got.Next, at: at}, entries: all[:0]}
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
			t.o.Log.Warn("a blob's name cannot be shown as a path, so it is left out", "name", e.Name)
		case undecided(e):
			p.held = append(p.held, e)
		default:
			p.entries = append(p.entries, e)
		}
	}
	if n := len(p.entries); n > 0 { // cloned, so that an outline keeps no page alive
		p.first, p.last = strings.Clone(p.entries[0].Name), strings.Clone(p.entries[n-1].Name)
	}
	return p
}
