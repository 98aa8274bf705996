// Package inode is the table of what the kernel holds of a mount: nodes with
// their lookup counts, and open handles. Every change goes to a memory file
// that outlives the worker, so a new one knows each ID that the kernel may use.
//
// A table is not safe for concurrent use.
package inode

import (
	"iter"
	"maps"
	"os"
	"syscall"

	"blobfused/azure"
)

// RootID is the kernel's name for the root.
const RootID = 1

// Node is a file or directory. L is what its user keeps beside it, which a new
// worker starts without. Save it after changing a field.
type Node[L any] struct {
	ID      uint64
	Ino     uint64      // st_ino
	Type    uint32      // the S_IFMT bits
	Blob    *azure.Blob // the version that it stands for; nil for a bare prefix or a new file
	Draft   string
	Removed bool          // unlinked here, as opposed to replaced by someone else
	Read    bool          // the mount has been allowed to read the blob
	Failure syscall.Errno // why its bytes were refused

	Live L

	parent   *Node[L] // nil for the root, and once it has lost its name
	name     string
	children map[string]*Node[L]
	lookups  uint64
	handles  int
	writers  int
	notes    string
}

// Notes returns what SetNotes stored.
func (n *Node[L]) Notes() string { return n.notes }

// Parent is nil for the root and for a node that has lost its name.
func (n *Node[L]) Parent() *Node[L] { return n.parent }

// Name is the node's blob segment in its parent, or the last one that it had.
func (n *Node[L]) Name() string { return n.name }

// Child returns nil if no node has the name.
func (n *Node[L]) Child(name string) *Node[L] { return n.children[name] }

// Children yields the nodes that are named in n.
func (n *Node[L]) Children() iter.Seq[*Node[L]] { return maps.Values(n.children) }

// IsLeaf says whether no node is named in n.
func (n *Node[L]) IsLeaf() bool { return len(n.children) == 0 }

// IsDir says whether n is a directory.
func (n *Node[L]) IsDir() bool { return n.Type == syscall.S_IFDIR }

// InKernel says whether the kernel has been given n, and has not forgotten it.
func (n *Node[L]) InKernel() bool { return n.lookups > 0 }

// Handles counts the open handles, and those of them that may write.
func (n *Node[L]) Handles() (all, writers int) { return n.handles, n.writers }

// Handle is an open file or directory.
type Handle[L any] struct {
	ID     uint64
	Node   *Node[L]
	Write  bool
	Direct bool     // its writes bypass the kernel's cache
	Names  []string // the latest that a directory has listed
	Place  Place

	Failure syscall.Errno // what its writes fail with, if not 0
}

// Place is how far a directory has been read.
type Place struct {
	Started bool
	Again   bool  // the listing is to start over, without the names in Skip
	Passed  int64 // how many names came before the handle's Names

	Prefix, Marker string   // of the next list request; no marker means that none is needed
	Pending, Skip  []string // names that the next pages must add, and must leave out
}

// Table holds a mount's nodes and handles.
type Table[L any] struct {
	nodes         map[uint64]*Node[L]
	inos          map[uint64]*Node[L] // of nodes that have a name, or are open without one
	handles       map[uint64]*Handle[L]
	lastID        uint64
	deferredError syscall.Errno
	log           log
}

// Open loads the table in file, or starts one with only a root if it is empty.
func Open[L any](file *os.File) (*Table[L], error) {
	t := &Table[L]{nodes: map[uint64]*Node[L]{}, inos: map[uint64]*Node[L]{}, handles: map[uint64]*Handle[L]{}, log: log{file: file}}
	if err := t.load(); err != nil {
		return nil, err
	}
	if t.Node(RootID) == nil {
		t.Add(&Node[L]{Ino: RootID, Type: syscall.S_IFDIR}, nil, "")
	}
	return t, t.Flush()
}

// Node returns nil for an ID that is not in use.
func (t *Table[L]) Node(id uint64) *Node[L] { return t.nodes[id] }

// Nodes yields every node, in no order.
func (t *Table[L]) Nodes() iter.Seq[*Node[L]] { return maps.Values(t.nodes) }

// Len is the number of nodes.
func (t *Table[L]) Len() int { return len(t.nodes) }

// Add gives n an ID and, with a parent, a name. Tools take two files with one
// st_ino for the same file, so n.Ino moves on while another name has it. So it
// does while a replaced file is open with it, or tail -F would not reopen.
func (t *Table[L]) Add(n *Node[L], parent *Node[L], name string) {
	t.lastID++
	n.ID = t.lastID
	for parent != nil && (t.inos[n.Ino] != nil || n.Ino <= RootID) {
		n.Ino++
	}
	t.nodes[n.ID] = n
	t.Move(n, parent, name)
}

// Move renames n. With no parent, it loses its name.
func (t *Table[L]) Move(n, parent *Node[L], name string) {
	old := n.parent
	if parent == nil {
		name = n.name
	}
	t.link(n, parent, name)
	t.Save(n)
	if old != nil {
		t.Collect(old)
	}
}

func (t *Table[L]) link(n, parent *Node[L], name string) {
	if old := n.parent; old != nil {
		if old.children[n.name] == n {
			delete(old.children, n.name)
		}
		if len(old.children) == 0 {
			old.children = nil // a map never shrinks
		}
	}
	if n.parent, n.name = parent, name; parent != nil {
		if parent.children == nil {
			parent.children = map[string]*Node[L]{}
		}
		parent.children[name] = n
	}
	t.trackIno(n)
}

// trackIno keeps n's st_ino taken for as long as n has a name or is open.
func (t *Table[L]) trackIno(n *Node[L]) {
	switch holder := t.inos[n.Ino]; {
	case n.parent != nil, holder == nil && n.handles > 0:
		t.inos[n.Ino] = n
	case holder == n && n.handles == 0:
		delete(t.inos, n.Ino)
	}
}

// SetNotes stores text that a new worker needs of n. Unlike n's fields, it is
// written only when it changes, so it may be large.
func (t *Table[L]) SetNotes(n *Node[L], notes string) {
	if n.notes != notes && t.nodes[n.ID] == n {
		n.notes = notes
		t.saveNotes(n)
	}
}

// Hold counts a reply that gives n to the kernel.
func (t *Table[L]) Hold(n *Node[L]) {
	n.lookups++
	t.log.add(tagLookups, n.ID, n.lookups)
}

// Forget undoes count Holds.
func (t *Table[L]) Forget(n *Node[L], count uint64) {
	n.lookups -= min(count, n.lookups)
	t.log.add(tagLookups, n.ID, n.lookups)
	t.Collect(n)
}

// Collect deletes n, and then its parents, if nothing refers to them.
func (t *Table[L]) Collect(n *Node[L]) {
	for n != nil && t.nodes[n.ID] == n && n.ID != RootID && n.lookups == 0 && n.handles == 0 && n.Draft == "" && n.IsLeaf() {
		parent := n.parent
		t.link(n, nil, "")
		delete(t.nodes, n.ID)
		t.log.add(tagDelete, n.ID)
		n = parent
	}
}

// Handle returns nil for an ID that is not open.
func (t *Table[L]) Handle(id uint64) *Handle[L] { return t.handles[id] }

// OpenHandle does nothing if id is open already, so a request can be replayed.
func (t *Table[L]) OpenHandle(id uint64, n *Node[L], write bool) {
	if t.handles[id] != nil {
		return
	}
	h := &Handle[L]{ID: id, Node: n, Write: write}
	t.handles[id] = h
	n.handles++
	if write {
		n.writers++
	}
	t.saveHandle(h)
}

// SetDirect notes that a handle's writes bypass the kernel's cache.
func (t *Table[L]) SetDirect(h *Handle[L]) {
	h.Direct = true
	t.log.add(tagDirect, h.ID)
}

// FailHandle makes a handle's later writes fail.
func (t *Table[L]) FailHandle(h *Handle[L], errno syscall.Errno) {
	h.Failure = errno
	t.log.add(tagHandleFailure, h.ID, uint64(errno))
}

// CloseHandle ends a handle. Collect its node afterwards.
func (t *Table[L]) CloseHandle(h *Handle[L]) {
	delete(t.handles, h.ID)
	h.Node.handles--
	if h.Write {
		h.Node.writers--
	}
	t.trackIno(h.Node)
	t.log.add(tagClose, h.ID)
}

// CloseAll ends every handle.
func (t *Table[L]) CloseAll() {
	for _, h := range t.handles {
		t.CloseHandle(h)
	}
}

// List keeps the first keep of a directory handle's names, and appends more.
func (t *Table[L]) List(h *Handle[L], keep int, more []string) {
	h.Names = append(h.Names[:keep], more...)
	t.saveNames(h, keep)
}

// SetPlace notes how far a directory has been read.
func (t *Table[L]) SetPlace(h *Handle[L], p Place) {
	h.Place = p
	t.savePlace(h)
}

// SwapDeferredError stores the failure that the next fsync is to report, and returns the one before.
func (t *Table[L]) SwapDeferredError(errno syscall.Errno) (old syscall.Errno) {
	if old, t.deferredError = t.deferredError, errno; old != errno {
		t.log.add(tagDeferredError, uint64(errno))
	}
	return old
}
