package testbed

import (
	"fmt"
	"html"
	"net/http"
	"sort"
	"strconv"
	"strings"
	"time"
)

// Synthetic is a read-only set of blobs that a proxy makes up, so that a test
// can have millions. Each holds its own name. Reading them takes no credential.
type Synthetic struct {
	Prefix string             // the names below it are the proxy's to answer for; it ends in "/"
	Count  int                // of blobs
	Name   func(i int) string // below Prefix; in ASCII, and ascending with i
}

const syntheticETag = "0x8D0000000000001"

var syntheticTime = time.Date(2020, time.January, 1, 0, 0, 0, 0, time.UTC)

// Synthesize answers listings, stats and reads below s.Prefix, in every container.
// Listings above it do not show it.
func (p *Proxy) Synthesize(s Synthetic) {
	p.Use(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, raw *http.Request) {
			switch r := Parse(raw); {
			case !strings.HasPrefix(r.Name, s.Prefix):
				next.ServeHTTP(w, raw)
			case r.Kind == List:
				s.list(w, r)
			case r.Is(Stat, Get):
				s.read(w, r)
			default:
				Fail(http.StatusForbidden, "AuthorizationPermissionMismatch")(w, r, next)
			}
		})
	})
}

func (s Synthetic) name(i int) string { return s.Prefix + s.Name(i) }

// search returns the index of the first blob whose name is not before from.
func (s Synthetic) search(from string) int {
	return sort.Search(s.Count, func(i int) bool { return s.name(i) >= from })
}

func (s Synthetic) list(w http.ResponseWriter, r *Request) {
	query := r.URL.Query()
	_, from, err := parseMarker(query.Get("marker"))
	if err != nil {
		WriteError(w, http.StatusBadRequest, "InvalidQueryParameterValue")
		return
	}
	var entries []entry
	size, modified := maxResults(query), syntheticTime.Format(http.TimeFormat)
	for i := s.search(max(from, r.Name)); i < s.Count && strings.HasPrefix(s.name(i), r.Name); {
		name := s.name(i)
		if len(entries) == size {
			writePage(w, r, entries, makeMarker(0, name))
			return
		}
		if prefix, ok := prefixOf(name, r.Name); ok && query.Has("delimiter") {
			entries, i = append(entries, entry{Name: prefix}), s.search(prefix+"\x7f")
			continue
		}
		entries = append(entries, entry{name, fmt.Sprintf("<Name>%s</Name><Properties><Last-Modified>%s</Last-Modified><Etag>%s</Etag>"+
			"<Content-Length>%d</Content-Length><BlobType>BlockBlob</BlobType></Properties><Metadata/>",
			html.EscapeString(name), modified, syntheticETag, len(name))})
		i++
	}
	writePage(w, r, entries, "")
}

func (s Synthetic) read(w http.ResponseWriter, r *Request) {
	if i := s.search(r.Name); i == s.Count || s.name(i) != r.Name {
		WriteError(w, http.StatusNotFound, "BlobNotFound")
		return
	}
	if span := r.Header.Get("X-Ms-Range"); span != "" {
		r.Header.Set("Range", span)
	}
	r.Header.Del("If-Match") // there is only one version
	w.Header().Set("Etag", strconv.Quote(syntheticETag))
	w.Header().Set("X-Ms-Blob-Type", "BlockBlob")
	http.ServeContent(w, r.Request, "", syntheticTime, strings.NewReader(r.Name))
}
