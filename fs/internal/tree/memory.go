package tree

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dgraph-io/ristretto/v2"
)

// Memory holds what every tree of a worker remembers, within one budget.
type Memory struct {
	now   func() time.Time
	trees atomic.Uint64

	// A page can weigh as much as a thousand of the small values, so they do
	// not compete for room.
	small cache // probed names, the outlines of listings, and counts of probes
	pages cache // the packed pages of listings

	mu         sync.Mutex // guards every Changes
	queue      []queued   // oldest first
	maxChanges int
}

// NewMemory returns a memory of about the given number of bytes.
func NewMemory(bytes int64, now func() time.Time) (*Memory, error) {
	small, smallErr := newCache(bytes * 3 / 16)
	pages, pagesErr := newCache(bytes * 10 / 16)
	return &Memory{now: now, small: small, pages: pages, maxChanges: int(bytes * 3 / 16 / changeCost)}, cmp.Or(smallErr, pagesErr)
}

// changeCost is about the memory of a change, with its blob and our metadata.
const changeCost = 896

// cost is about the memory that an entry takes.
func (e Entry) cost() int64 {
	if e.Blob == nil {
		return int64(96 + len(e.Name))
	}
	cost := 512 + len(e.Name)
	for _, p := range e.Blob.Meta {
		cost += 32 + len(p.Key) + len(p.Value)
	}
	return int64(cost)
}

// cache may turn a value away or lose it, which costs a request and no more.
type cache struct{ values *ristretto.Cache[string, any] }

func newCache(bytes int64) (cache, error) {
	values, err := ristretto.NewCache(&ristretto.Config[string, any]{NumCounters: max(bytes/256, 1024), MaxCost: bytes, BufferItems: 64})
	return cache{values}, err
}

// set returns once a lookup would find the value. Each set follows a request,
// beside which that wait is short.
func (c cache) set(key string, value any, cost int64, life time.Duration) {
	const overhead = 128 // ristretto's maps
	if life > 0 && c.values.SetWithTTL(key, value, cost+overhead, life) {
		c.values.Wait()
	}
}

// get returns the zero value if there is none.
func get[V any](c cache, key string) V {
	value, _ := c.values.Get(key)
	typed, _ := value.(V)
	return typed
}

// The kinds of key.
const (
	keyProbe   = "p"
	keyDemand  = "d"
	keyListing = "l"
	keyPage    = "e"
)

func (t *Tree) key(kind, name string) string { return t.id + "\x00" + kind + name }
