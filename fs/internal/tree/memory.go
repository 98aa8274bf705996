package tree

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/dgraph-io/ristretto/v2"
)

// Memory holds what every tree of a worker remembers, within one budget.
//
// ristretto takes a value late, and when full turns away one that nobody has
// asked for yet, which is just what a listing ahead of a walker is. So the
// newest values wait in a window, and go to ristretto as they leave it.
type Memory struct {
	cache *ristretto.Cache[string, any]
	trees atomic.Uint64

	windowMu sync.Mutex
	window   map[string]*recent
	order    []*recent // oldest first
	room     int64

	mu         sync.Mutex // guards every Changes
	queue      []queued   // oldest first
	maxChanges int
}

type recent struct {
	key     string
	value   any
	cost    int64
	expires time.Time
}

// NewMemory returns a memory of about the given number of bytes.
func NewMemory(bytes int64) (*Memory, error) {
	cache, err := ristretto.NewCache(&ristretto.Config[string, any]{NumCounters: bytes / 256, MaxCost: bytes / 2, BufferItems: 64})
	return &Memory{cache: cache, window: map[string]*recent{}, room: bytes / 4, maxChanges: int(bytes / 4 / changeCost)}, err
}

// changeCost is about the memory of a change, with its blob and our metadata.
const changeCost = 768

// cost is about the memory that an entry takes.
func (e Entry) cost() int64 {
	if e.Blob == nil {
		return int64(96 + len(e.Name))
	}
	cost := 352 + len(e.Name)
	for _, p := range e.Blob.Meta {
		cost += 32 + len(p.Key) + len(p.Value)
	}
	return int64(cost)
}

func (m *Memory) get(key string) (any, bool) {
	value, ok := m.cache.Get(key) // which also counts toward its admission
	m.windowMu.Lock()
	defer m.windowMu.Unlock()
	if r := m.window[key]; r != nil {
		return r.value, true
	}
	return value, ok
}

func (m *Memory) set(key string, value any, cost int64, life time.Duration) {
	r := &recent{key, value, cost + 2*int64(len(key)) + 128, time.Now().Add(life)}
	m.windowMu.Lock()
	defer m.windowMu.Unlock()
	m.window[key], m.order, m.room = r, append(m.order, r), m.room-r.cost
	for m.room < 0 && len(m.order) > 1 {
		old := m.order[0]
		m.order[0], m.order, m.room = nil, m.order[1:], m.room+old.cost
		if m.window[old.key] != old {
			continue
		}
		delete(m.window, old.key)
		if left := time.Until(old.expires); left > 0 {
			m.cache.SetWithTTL(old.key, old.value, old.cost, left)
		}
	}
}
