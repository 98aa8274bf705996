package fs

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs/internal/tree"
)

// Shared is what the mounts of one worker have in common: one budget of
// memory, and word of each other's changes.
type Shared struct {
	memory   *tree.Memory
	maxNodes int64
	nodes    atomic.Int64
	pruning  atomic.Bool

	mu     sync.Mutex
	groups map[*cache.Container]*group
}

// group is the mounts of one container. Shared.mu guards mounts.
type group struct {
	shared    *Shared
	container *cache.Container
	changes   *tree.Changes
	mounts    []*Mount
}

// NewShared gives a fifth of memory, in bytes, to listings and a fifth to
// nodes. The rest is for buffers and the garbage collector.
func NewShared(memory int64) (*Shared, error) {
	const nodeCost = 1024
	remembered, err := tree.NewMemory(memory / 5)
	return &Shared{memory: remembered, maxNodes: memory / 5 / nodeCost, groups: map[*cache.Container]*group{}}, err
}

func (s *Shared) groupOf(c *cache.Container) *group {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.groups[c] == nil {
		s.groups[c] = &group{shared: s, container: c, changes: s.memory.NewChanges()}
	}
	g := s.groups[c]
	g.mounts = append(g.mounts, nil) // a place, so that the group lasts until add
	return g
}

func (s *Shared) add(m *Mount) {
	s.mu.Lock()
	defer s.mu.Unlock()
	m.group.mounts[slices.Index(m.group.mounts, nil)] = m
}

func (s *Shared) remove(m *Mount) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := m.group
	if g.mounts = slices.DeleteFunc(g.mounts, func(o *Mount) bool { return o == m }); len(g.mounts) == 0 {
		delete(s.groups, g.container)
	}
}

// mounts returns those of one group or, for nil, of all.
func (s *Shared) mounts(only *group) (mounts []*Mount) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if only != nil {
		mounts = slices.Clone(only.mounts)
	} else {
		for _, g := range s.groups {
			mounts = append(mounts, g.mounts...)
		}
	}
	return slices.DeleteFunc(mounts, func(m *Mount) bool { return m == nil })
}

// news is a change that one mount has made in storage.
type news struct {
	tree.Entry
	was *azure.Blob // set if only the metadata of this version changed
}

// announce makes changes show in every mount of the container before the call
// that made them returns. The caller has recorded them in the tree, and applied
// them to its own nodes.
func (m *Mount) announce(ctx context.Context, changes ...news) {
	var sent []<-chan struct{}
	for _, peer := range m.group.shared.mounts(m.group) {
		if peer == m {
			continue
		}
		peer.locked(func() {
			for _, change := range changes {
				if done := peer.hearLocked(change); done != nil {
					sent = append(sent, done)
				}
			}
		})
	}
	if len(sent) == 0 {
		return
	}
	// A peer's kernel takes the directory's lock for this, and its holder may be
	// waiting for us in turn. Past the wait, its opens of the old node fail with
	// ESTALE, on which the kernel looks the name up again.
	ctx, cancel := context.WithTimeout(ctx, 250*time.Millisecond)
	defer cancel()
	for _, done := range sent {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// hearLocked applies another's change. It returns a channel that is closed once
// the kernel has been told, or nil.
func (m *Mount) hearLocked(change news) <-chan struct{} {
	if root := m.root(); change.Name == m.rootName() && change.Blob != nil {
		m.setRootLocked(change.Entry)
		m.notifier.attr(root.ID)
		return nil
	}
	rest, inside := strings.CutPrefix(change.Name, m.o.Scope.Prefix)
	if !inside {
		return nil
	}
	dir := m.root()
	segments := strings.Split(rest, "/")
	for _, segment := range segments[:len(segments)-1] {
		if dir = dir.Child(segment); dir == nil {
			return nil
		}
	}
	n := dir.Child(segments[len(segments)-1])
	if change.was == nil && (n == nil || !change.Exists()) {
		dir.Live.touched = change.At
		m.notifier.attr(dir.ID)
	}
	switch {
	case n == nil || m.unsavedLocked(n) || change.At.Before(n.Live.at):
	case n.IsDir() && change.Dir, change.was != nil && n.Live.file == nil && sameVersion(n.Blob, change.was):
		m.setBlobLocked(n, change.Blob, change.At)
		n.Live.ctime, n.Live.touched = change.At, time.Time{}
		m.notifier.attr(n.ID)
	case n.IsDir() || !sameVersion(n.Blob, change.Blob):
		return m.supersedeLocked(n)
	}
	return nil
}
