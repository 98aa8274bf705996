package testbed

import (
	"bytes"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"html"
	"net/http"
	"net/url"
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode/utf16"
)

// PageSize is the most entries that the service puts in one page of a listing.
const PageSize = 5000

// Paging says how a proxy cuts and orders listings.
type Paging struct {
	// Sizes caps the entries of each page in turn, over and over. A 0 is an empty
	// page with a marker. At least one must be positive; nil means full pages.
	Sizes []int
	// Hierarchical sorts "/" first, as an account with a hierarchical namespace
	// does. Otherwise the order is by UTF-16 unit alone.
	Hierarchical bool
}

// Repage makes every listing follow paging. Its markers are opaque, as the
// service's are and Azurite's are not.
func (p *Proxy) Repage(paging Paging) {
	if paging.Sizes == nil {
		paging.Sizes = []int{PageSize}
	}
	p.Use(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, raw *http.Request) {
			if r := Parse(raw); r.Kind == List {
				paging.serve(w, r, next)
			} else {
				next.ServeHTTP(w, raw)
			}
		})
	})
}

// entry is a blob, or with no XML a prefix.
type entry struct {
	Name string `xml:"Name"`
	XML  string `xml:",innerxml"`
}

func (g Paging) serve(w http.ResponseWriter, r *Request, next http.Handler) {
	// The client's own request settles whether it may list at all.
	if reply := record(next, r.Request); reply.Code != http.StatusOK {
		replay(w, reply)
		return
	}
	query := r.URL.Query()
	page, from, err := parseMarker(query.Get("marker"))
	if err != nil {
		WriteError(w, http.StatusBadRequest, "InvalidQueryParameterValue")
		return
	}
	entries := listAll(r, next)
	if query.Has("delimiter") {
		for i, e := range entries {
			if prefix, ok := prefixOf(e.Name, r.Name); ok {
				entries[i] = entry{Name: prefix}
			}
		}
	}
	slices.SortFunc(entries, func(a, b entry) int { return g.compare(a.Name, b.Name) })
	entries = slices.Compact(entries)
	entries = entries[sort.Search(len(entries), func(i int) bool { return g.compare(entries[i].Name, from) >= 0 }):]

	marker := ""
	size := min(g.Sizes[page%len(g.Sizes)], maxResults(query))
	if size < len(entries) {
		entries, marker = entries[:size], makeMarker(page+1, entries[size].Name)
	}
	writePage(w, r, entries, marker)
}

func (g Paging) compare(a, b string) int {
	if g.Hierarchical {
		a, b = strings.ReplaceAll(a, "/", "\x00"), strings.ReplaceAll(b, "/", "\x00")
	}
	return slices.Compare(utf16.Encode([]rune(a)), utf16.Encode([]rune(b)))
}

// listAll returns every blob under r's prefix.
func listAll(r *Request, next http.Handler) (all []entry) {
	query := url.Values{"restype": {"container"}, "comp": {"list"}, "prefix": {r.Name}}
	if include := r.URL.Query().Get("include"); include != "" {
		query.Set("include", include)
	}
	for {
		var page struct {
			Blobs []entry `xml:"Blobs>Blob"`
			Next  string  `xml:"NextMarker"`
		}
		reply := record(next, inner(r, http.MethodGet, query))
		if reply.Code != http.StatusOK || xml.Unmarshal(reply.Body.Bytes(), &page) != nil {
			panic(http.ErrAbortHandler)
		}
		all = append(all, page.Blobs...)
		if page.Next == "" {
			return all
		}
		query.Set("marker", page.Next)
	}
}

// prefixOf returns the prefix that stands for name in a listing of dir, if any does.
func prefixOf(name, dir string) (string, bool) {
	i := strings.IndexByte(name[len(dir):], '/')
	return name[:len(dir)+i+1], i >= 0
}

func maxResults(query url.Values) int {
	if n, err := strconv.Atoi(query.Get("maxresults")); err == nil {
		return min(n, PageSize)
	}
	return PageSize
}

func makeMarker(page int, next string) string {
	return fmt.Sprintf("%d!%s", page, base64.StdEncoding.EncodeToString([]byte(next)))
}

func parseMarker(marker string) (page int, from string, err error) {
	if marker == "" {
		return 0, "", nil
	}
	number, encoded, _ := strings.Cut(marker, "!")
	name, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return 0, "", err
	}
	page, err = strconv.Atoi(number)
	return page, string(name), err
}

func writePage(w http.ResponseWriter, r *Request, entries []entry, marker string) {
	var page bytes.Buffer
	fmt.Fprintf(&page, `<?xml version="1.0" encoding="utf-8"?><EnumerationResults ContainerName="%s"><Prefix>%s</Prefix><Blobs>`,
		html.EscapeString(r.Container), html.EscapeString(r.Name))
	for _, e := range entries {
		if e.XML == "" {
			fmt.Fprintf(&page, "<BlobPrefix><Name>%s</Name></BlobPrefix>", html.EscapeString(e.Name))
		} else {
			fmt.Fprintf(&page, "<Blob>%s</Blob>", e.XML)
		}
	}
	fmt.Fprintf(&page, "</Blobs><NextMarker>%s</NextMarker></EnumerationResults>", marker)
	w.Header().Set("Content-Type", "application/xml")
	_, _ = page.WriteTo(w)
}
