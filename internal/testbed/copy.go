package testbed

import (
	"net/http"
	"sync"
)

// CopyOutcome is how an asynchronous copy ends.
type CopyOutcome string

// The values of x-ms-copy-status after "pending".
const (
	CopySucceeds CopyOutcome = "success"
	CopyFails    CopyOutcome = "failed"
	CopyAborts   CopyOutcome = "aborted"
)

const copyID = "7e57bed0-0000-4000-8000-00000000c0b1"

// CopyAsynchronously makes Copy Blob empty its destination and answer "pending".
// The copy ends when the destination has been asked about polls times.
func (p *Proxy) CopyAsynchronously(polls int, outcome CopyOutcome) {
	p.Use(func(next http.Handler) http.Handler {
		return &slowCopies{next: next, polls: polls, outcome: outcome, copies: map[string]*slowCopy{}}
	})
}

type slowCopies struct {
	next    http.Handler
	polls   int
	outcome CopyOutcome

	mu     sync.Mutex
	copies map[string]*slowCopy // by the destination's URL path
}

type slowCopy struct {
	header http.Header // of the request that began it
	polls  int
	status CopyOutcome
}

func (c *slowCopies) ServeHTTP(w http.ResponseWriter, raw *http.Request) {
	r := Parse(raw)
	if r.Kind == Copy {
		c.begin(w, r)
		return
	}
	c.mu.Lock()
	job := c.copies[r.URL.Path]
	if job == nil {
		c.mu.Unlock()
		c.next.ServeHTTP(w, raw)
		return
	}
	defer c.mu.Unlock()
	if r.Header.Get("X-Ms-Copy-Action") == "abort" && job.status == "pending" {
		job.status = CopyAborts
		w.WriteHeader(http.StatusNoContent)
		return
	}
	if r.Kind == Stat && job.status == "pending" {
		if job.polls++; job.polls >= c.polls {
			c.finish(r, job)
		}
	}
	reply := record(c.next, raw)
	if r.Is(Stat, Get) {
		reply.Header().Set("X-Ms-Copy-Id", copyID)
		reply.Header().Set("X-Ms-Copy-Status", string(job.status))
	} else if r.Is(Changes...) && reply.Code < http.StatusMultipleChoices {
		delete(c.copies, r.URL.Path)
	}
	replay(w, reply)
}

// begin stores an empty blob under the copy's conditions and metadata.
func (c *slowCopies) begin(w http.ResponseWriter, r *Request) {
	empty := inner(r, http.MethodPut, nil)
	empty.Header = r.Header.Clone()
	empty.Header.Del("Authorization")
	empty.Header.Del("X-Ms-Copy-Source")
	empty.Header.Del("X-Ms-Source-If-Match")
	empty.Header.Set("X-Ms-Blob-Type", "BlockBlob")
	reply := record(c.next, empty)
	if reply.Code == http.StatusCreated {
		c.mu.Lock()
		c.copies[r.URL.Path] = &slowCopy{header: r.Header.Clone(), status: "pending"}
		c.mu.Unlock()
		reply.Code = http.StatusAccepted
		reply.Header().Set("X-Ms-Copy-Id", copyID)
		reply.Header().Set("X-Ms-Copy-Status", "pending")
	}
	replay(w, reply)
}

func (c *slowCopies) finish(r *Request, job *slowCopy) {
	if job.status = c.outcome; job.status != CopySucceeds {
		return
	}
	whole := inner(r, http.MethodPut, nil)
	whole.Header = job.header
	for _, name := range []string{"Authorization", "If-Match", "If-None-Match"} {
		whole.Header.Del(name)
	}
	if record(c.next, whole).Code != http.StatusAccepted {
		job.status = CopyFails
	}
}
