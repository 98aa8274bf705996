package tree

import (
	"context"
	"maps"
	"slices"
	"time"
)

// Cursor reads one directory, a page at a time. It keeps no more than the
// outlines of the pages that it has passed.
type Cursor struct {
	tree   *Tree
	prefix string
	reuse  time.Duration // the age up to which a remembered listing serves; 0 if none does

	started bool
	last    outline
	old     listing // the remembered listing that is being read, if any
	passed  listing
	resumed bool                // passed does not start at the first page
	pending []Entry             // names to return with the next page
	skip    map[string]struct{} // by segment: names that were returned ahead of their page
}

// List starts to read a directory. Unless listings are trusted, it asks storage.
func (t *Tree) List(prefix string) *Cursor {
	c := &Cursor{tree: t, prefix: prefix, skip: map[string]struct{}{}}
	if t.o.TrustListings {
		c.reuse = t.o.Timeout
	}
	return c
}

// ListAsLastSeen reads a directory from memory, for an outage. It returns nil
// unless all of the listing is there.
func (t *Tree) ListAsLastSeen(prefix string) *Cursor {
	l := t.listing(prefix)
	if !l.complete() || slices.ContainsFunc(l, func(o outline) bool { return o.chunks == nil && t.inMemory(prefix, &o) == nil }) {
		return nil
	}
	c := t.List(prefix)
	c.reuse = t.listingLife()
	return c
}

// Position is where a cursor is, in a form that outlasts the process.
type Position struct {
	Marker  string
	Pending []string // segments that were seen, and have yet to be returned
	Skip    []string // segments that must not be returned again
}

// Position says where the next page starts.
func (c *Cursor) Position() Position {
	at := Position{Marker: c.last.next, Skip: slices.Sorted(maps.Keys(c.skip))}
	for _, e := range c.last.held {
		at.Pending = append(at.Pending, e.Name[len(c.prefix):])
	}
	return at
}

// Resume goes on from another cursor's position.
func (t *Tree) Resume(prefix string, at Position) *Cursor {
	c := t.List(prefix)
	c.started, c.resumed, c.last.next = true, true, at.Marker
	c.Skip(at.Skip...)
	for _, segment := range at.Pending {
		c.pending = append(c.pending, Entry{Name: prefix + segment})
	}
	return c
}

// Prefix is the directory being read.
func (c *Cursor) Prefix() string { return c.prefix }

// Skip leaves names, given by their segments, out of the pages to come.
func (c *Cursor) Skip(segments ...string) {
	for _, segment := range segments {
		c.skip[segment] = struct{}{}
	}
}

// Next returns more of the directory's entries, with this machine's changes
// applied. After an error, go on from an earlier Position.
func (c *Cursor) Next(ctx context.Context) (entries []Entry, more bool, err error) {
	listed, more, err := c.nextListed(ctx)
	if err != nil {
		return nil, true, err
	}
	entries = make([]Entry, 0, len(listed))
	for _, e := range listed {
		e, known := c.tree.Current(e)
		if !e.Exists() && (!known || e.At.IsZero()) {
			if e, _, err = c.tree.Lookup(ctx, e.Name); err != nil {
				return nil, true, err
			}
		}
		if e.Exists() {
			entries = append(entries, e)
		}
	}
	return entries, more, nil
}

// nextListed returns the next page's entries, which the caller must not change,
// with an empty one for each name that this machine has changed since.
func (c *Cursor) nextListed(ctx context.Context) (entries []Entry, more bool, err error) {
	p, err := c.nextPage(ctx)
	if err != nil {
		return nil, true, err
	}
	if !c.started { // what this machine has made since the page was asked for
		c.pending = c.tree.changes.since(c.prefix, p.at)
	}
	c.started, c.last = true, p.outline
	entries = p.entries
	if len(c.pending)+len(c.skip) == 0 {
		return entries, p.next != "", nil
	}
	entries = slices.Clone(entries)
	var early []string
	for _, e := range c.pending {
		if i, listed := find(p.entries, e.Name); !listed {
			entries, early = append(entries, e), append(early, e.Name[len(c.prefix):])
		} else if c.resumed { // the page before may have had its marker
			entries[i] = e
		}
	}
	entries = slices.DeleteFunc(entries, func(e Entry) bool {
		_, skip := c.skip[e.Name[len(c.prefix):]]
		return skip || Reserved(e.Name[len(c.prefix):])
	})
	slices.SortFunc(entries, byName)
	c.pending = nil
	c.Skip(early...)
	return entries, p.next != "", nil
}

func (c *Cursor) nextPage(ctx context.Context) (p page, err error) {
	t := c.tree
	if !c.started {
		if l := t.listing(c.prefix); l != nil && t.within(l[0].at, c.reuse) {
			c.old = l
		}
	}
	if i := len(c.passed); i < len(c.old) && c.old[i].marker == c.last.next && t.within(c.old[i].at, c.reuse) {
		if p := t.load(c.prefix, &c.old[i]); p != nil {
			c.passed = append(c.passed, c.old[i])
			return p.unpack(), nil
		}
	}
	ahead := false
	if !c.started {
		p, ahead = t.fromWalk(ctx, c.prefix)
	}
	if !ahead {
		if p, err = t.fetch(ctx, c.prefix, c.last); err != nil {
			return p, err
		}
	}
	if !c.resumed {
		c.passed = t.extend(c.prefix, c.passed, p)
	}
	return p, nil
}

// Inhabited says whether anything is known to be left in a directory. That is a
// question of presence, which a remembered listing may answer.
func (t *Tree) Inhabited(ctx context.Context, prefix string) (bool, error) {
	c := t.List(prefix)
	for c.reuse = t.o.Timeout; ; {
		entries, more, err := c.nextListed(ctx)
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
