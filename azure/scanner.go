package azure

import (
	"bytes"
	"errors"
	"iter"
	"strconv"
	"strings"
)

var errMalformed = errors.New("the reply is not the XML that the Blob service sends")

// scanner reads the plain XML that the service writes: elements, attributes
// and character references. It exists because encoding/xml would cost more than
// all the rest of a listing. The first error sticks, and ends every loop.
type scanner struct {
	rest       []byte
	depth      int    // of open elements
	empty      bool   // the last tag closed itself
	attributes []byte // of the last start tag
	err        error
}

func (s *scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// next moves past the next tag, and returns its name if it is a start tag.
func (s *scanner) next() []byte {
	start := bytes.IndexByte(s.rest, '<')
	length := tagLength(s.rest[start+1:])
	if start < 0 || length <= 0 || s.rest[start+1] == '!' {
		s.fail(errMalformed)
		return nil
	}
	tag := s.rest[start+1 : start+1+length]
	s.rest = s.rest[start+length+2:]
	switch tag[0] {
	case '?':
		return nil
	case '/':
		s.depth--
		return nil
	}
	if s.empty = tag[length-1] == '/'; s.empty {
		tag = tag[:length-1]
	} else {
		s.depth++
	}
	tag, s.attributes, _ = bytes.Cut(tag, []byte(" "))
	return tag
}

// tagLength finds the closing bracket, which may also stand inside quotes.
func tagLength(text []byte) int {
	quoted := false
	for i, c := range text {
		if c == '"' {
			quoted = !quoted
		} else if c == '>' && !quoted {
			return i
		}
	}
	return -1
}

// root enters the document's element, which must have this name.
func (s *scanner) root(name string) {
	var found []byte
	for found == nil && s.err == nil {
		found = s.next()
	}
	if string(found) != name {
		s.fail(errMalformed)
	}
}

// children enters each child of the element just entered. What the loop's body
// leaves unread is skipped.
func (s *scanner) children() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if s.empty {
			return
		}
		for level := s.depth; s.err == nil && s.depth >= level; {
			direct := s.depth == level
			if name := s.next(); name != nil && direct && !yield(name) {
				return
			}
		}
	}
}

// raw returns the text of the element just entered, with its references.
func (s *scanner) raw() []byte {
	if s.empty {
		return nil
	}
	text, _, _ := bytes.Cut(s.rest, []byte("<"))
	return text
}

func (s *scanner) size() int64 {
	n, err := strconv.ParseUint(string(s.raw()), 10, 63)
	if err != nil {
		s.fail(errMalformed)
	}
	return int64(n)
}

var entities = map[string]rune{"amp": '&', "lt": '<', "gt": '>', "quot": '"', "apos": '\''}

func (s *scanner) text() string {
	rest := string(s.raw())
	if !strings.Contains(rest, "&") {
		return rest
	}
	var text strings.Builder
	for {
		before, after, found := strings.Cut(rest, "&")
		text.WriteString(before)
		if !found {
			return text.String()
		}
		var reference string
		reference, rest, _ = strings.Cut(after, ";")
		text.WriteRune(s.resolve(reference))
	}
}

func (s *scanner) resolve(reference string) rune {
	if r, ok := entities[reference]; ok {
		return r
	}
	digits, numeric := strings.CutPrefix(reference, "#")
	base := 10
	if hex, ok := strings.CutPrefix(digits, "x"); ok {
		digits, base = hex, 16
	}
	code, err := strconv.ParseUint(digits, base, 21)
	if err != nil || !numeric {
		s.fail(errMalformed)
	}
	return rune(code)
}
