package fs

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"blobfused/azure"
)

// This file keeps the number of nodes within the worker's budget. A node lasts
// until the kernel forgets it, which it does by itself only when the whole
// machine is short of memory.

const (
	// prunePause bounds the work of pruning when the nodes are all in use.
	prunePause = 10 * time.Millisecond
	// pruneBatch is how many nodes one notification names.
	pruneBatch = 512
	// pruneSample is how many nodes are looked at for each that is to go.
	pruneSample = 4
	// forgetTime is how long the kernel's FORGETs get to arrive after DropUnused.
	forgetTime = 100 * time.Millisecond
)

// oldKernel is what a Kernel may offer in place of Prune, which needs Linux 6.18.
type oldKernel interface {
	// DropUnused has the kernel forget every node that nothing uses. It takes privilege.
	DropUnused() error
	// MountedNames returns the last segment of each mount point and bind mount's source.
	MountedNames() map[string]bool
}

// count notes that a mount's nodes grew or shrank, and starts pruning past the budget.
func (s *Shared) count(grown int) {
	if s.nodes.Add(int64(grown)) > s.maxNodes && grown > 0 && s.pruning.CompareAndSwap(false, true) {
		go s.prune()
	}
}

// prune takes nodes from the mount that has most.
func (s *Shared) prune() {
	defer time.AfterFunc(prunePause, func() { s.pruning.Store(false) })
	var largest *Mount
	most := 0
	for _, m := range s.mounts(nil) {
		m.locked(func() {
			if m.table.Len() > most && !m.draining && m.notifier.idle() {
				largest, most = m, m.table.Len()
			}
		})
	}
	if largest != nil && int64(most) > s.maxNodes/64 {
		largest.locked(func() { largest.pruneLocked(int(s.nodes.Load() - s.maxNodes*15/16)) })
	}
}

func isIdle(n *node) bool {
	open, _ := n.Handles()
	return n.Parent() != nil && n.IsLeaf() && open == 0 && n.Live.file == nil
}

// pruneLocked asks the kernel to forget idle nodes. It takes those that were looked up
// longest ago from a random sample, as sorting all of them costs more than a few wrong choices.
func (m *nodeTable) pruneLocked(count int) {
	if m.now().Sub(m.droppedAt) < forgetTime {
		return
	}
	idle := make([]*node, 0, min(max(pruneSample*count, pruneBatch), m.table.Len()))
	for n := range m.table.Nodes() {
		if len(idle) == cap(idle) {
			break
		} else if isIdle(n) {
			idle = append(idle, n)
		}
	}
	slices.SortFunc(idle, func(a, b *node) int { return cmp.Compare(a.Live.lastLookup, b.Live.lastLookup) })
	var ids []uint64
	for _, n := range idle[:max(0, min(count, len(idle)))] {
		m.lookups++
		n.Live.lastLookup = m.lookups // if the kernel keeps it, the next round tries others
		ids = append(ids, n.ID)
	}
	m.notifier.push(func(k Kernel) {
		for batch := range slices.Chunk(ids, pruneBatch) {
			if err := k.Prune(batch); errors.Is(err, errors.ErrUnsupported) {
				m.pruneOnOldKernel(k, ids)
				return
			}
		}
	})
}

// pruneOnOldKernel leaves it to the kernel to say what is in use, if it may.
// Otherwise it can only invalidate names, which the kernel does whether they are
// in use or not. So it leaves alone whatever may be: a file that is open or part
// of a mount, and any directory, since nothing tells us who is working in one.
func (m *nodeTable) pruneOnOldKernel(k Kernel, ids []uint64) {
	var mounted map[string]bool
	if old, ok := k.(oldKernel); ok {
		if old.DropUnused() == nil {
			m.locked(func() { m.droppedAt = m.now() })
			return
		}
		mounted = old.MountedNames()
	}
	for _, id := range ids {
		var parent uint64
		var shown string
		m.locked(func() {
			if n := m.table.Node(id); n != nil && isIdle(n) && !n.IsDir() && !m.noOpens {
				parent = n.Parent().ID
				shown, _ = azure.DecodeName(n.Name())
			}
		})
		if parent != 0 && !mounted[shown] {
			_ = k.InvalidateEntry(parent, shown) // it fails if the kernel has no such name
		}
	}
}
