package testbed

import (
	"net/http"
	"regexp"
	"time"
)

var httpDate = regexp.MustCompile(`\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT`)

// SkewClock makes the service's clock seem ahead of this machine's, or with a
// negative amount behind it, in replies' headers and in listings.
func (p *Proxy) SkewClock(by time.Duration) {
	shift := func(date string) string {
		t, _ := time.Parse(http.TimeFormat, date) // it matched httpDate
		return t.Add(by).Format(http.TimeFormat)
	}
	p.Use(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			reply := record(next, r)
			for name := range reply.Header() {
				if value := reply.Header().Get(name); httpDate.MatchString(value) {
					reply.Header().Set(name, httpDate.ReplaceAllStringFunc(value, shift))
				}
			}
			if Parse(r).Kind == List {
				body := httpDate.ReplaceAllStringFunc(reply.Body.String(), shift)
				reply.Body.Reset()
				reply.Body.WriteString(body)
			}
			replay(w, reply)
		})
	})
}
