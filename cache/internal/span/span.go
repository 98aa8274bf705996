// Package span keeps sets of byte ranges.
package span

import (
	"slices"
	"sort"
)

// Span is the bytes from Start up to End.
type Span struct {
	Start int64 `json:"s"`
	End   int64 `json:"e"`
}

// Len is the number of bytes in s.
func (s Span) Len() int64 { return s.End - s.Start }

// Set holds spans in order. No two touch.
type Set []Span

// after returns the index of the first span that ends after off.
func (s Set) after(off int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].End > off })
}

// Add puts the bytes from start up to end in the set.
func (s *Set) Add(start, end int64) {
	if start >= end {
		return
	}
	i := s.after(start - 1)
	j := i
	for ; j < len(*s) && (*s)[j].Start <= end; j++ {
		start, end = min(start, (*s)[j].Start), max(end, (*s)[j].End)
	}
	*s = slices.Replace(*s, i, j, Span{start, end})
}

// Before returns a copy of the set without the bytes from end on.
func (s Set) Before(end int64) Set {
	i := s.after(end)
	cut := slices.Clone(s[:i])
	if i < len(s) && s[i].Start < end {
		cut = append(cut, Span{s[i].Start, end})
	}
	return cut
}

// Run says whether off is in the set, and how far, up to limit, that stays so.
func (s Set) Run(off, limit int64) (in bool, end int64) {
	i := s.after(off)
	switch {
	case i == len(s):
		return false, limit
	case s[i].Start <= off:
		return true, min(s[i].End, limit)
	default:
		return false, min(s[i].Start, limit)
	}
}

// Covers says whether every byte from start up to end is in the set.
func (s Set) Covers(start, end int64) bool {
	in, to := s.Run(start, end)
	return in && to == end
}

// Overlaps says whether any byte from start up to end is in the set.
func (s Set) Overlaps(start, end int64) bool {
	in, to := s.Run(start, end)
	return in || to < end
}
