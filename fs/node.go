package fs

import (
	"cmp"
	"slices"
	"strings"
	"syscall"
	"time"

	"blobfused/azure"
	"blobfused/fs/internal/inode"
	"blobfused/fs/internal/tree"
)

func (m *nodeTable) root() *node { return m.table.Node(inode.RootID) }

// rootName is the blob that holds the root's attributes: the subdirectory's
// marker or, as a container has none, one of our own.
func (m *nodeTable) rootName() string {
	return cmp.Or(strings.TrimSuffix(m.o.Scope.Prefix, "/"), azure.RootName)
}

func (m *nodeTable) setRootLocked(e tree.Entry) {
	if root := m.root(); !e.At.Before(root.Live.at) {
		if !e.Dir {
			e.Blob = nil
		}
		m.setBlobLocked(root, e.Blob, e.At)
	}
}

// nodeLocked returns the node that the request is for.
func (c *call) nodeLocked() (*node, error) {
	n := c.table.Node(c.header.NodeId)
	if n == nil {
		return nil, syscall.ESTALE
	}
	if n.Blob != nil {
		c.name = n.Blob.Name
	} else if n.Live.file != nil {
		c.name = c.blobNameLocked(n)
	}
	return n, nil
}

func (c *call) node() (n *node, err error) {
	c.locked(func() { n, err = c.nodeLocked() })
	return n, err
}

// pathLocked returns a node's blob name, which for the root is the mount's prefix
// without its slash. ok is false if the node or a directory above it has lost its name.
func (m *nodeTable) pathLocked(n *node) (name string, ok bool) {
	var segments []string
	for ; n.Parent() != nil; n = n.Parent() {
		segments = append(segments, n.Name())
	}
	slices.Reverse(segments)
	return strings.TrimSuffix(m.o.Scope.Prefix+strings.Join(segments, "/"), "/"), n.ID == inode.RootID
}

// prefixLocked returns what the names in a directory start with.
func (m *nodeTable) prefixLocked(dir *node) (string, error) {
	name, ok := m.pathLocked(dir)
	switch {
	case !ok && dir.Removed:
		return "", syscall.ENOENT
	case !ok:
		return "", syscall.ESTALE
	case name == "":
		return "", nil
	}
	return name + "/", nil
}

func (m *nodeTable) childLocked(dirID uint64, segment string) *node {
	if dir := m.table.Node(dirID); dir != nil {
		return dir.Child(segment)
	}
	return nil
}

func (m *nodeTable) childNameLocked(dirID uint64, segment string) (dir *node, name string, err error) {
	if dir = m.table.Node(dirID); dir == nil {
		return nil, "", syscall.ESTALE
	}
	prefix, err := m.prefixLocked(dir)
	return dir, prefix + segment, err
}

// blobNameLocked returns the blob that a change to n would go to, even if n has lost its name.
func (m *nodeTable) blobNameLocked(n *node) string {
	name, ok := m.pathLocked(n)
	switch {
	case n.ID == inode.RootID:
		return m.rootName()
	case ok:
		return name
	}
	return storedName(n)
}

// storedName returns the blob that a file's bytes are in or are going to, whatever its path.
func storedName(n *node) string {
	switch {
	case n.Live.file != nil:
		return n.Live.file.draft.State().Name
	case n.Blob != nil:
		return n.Blob.Name
	}
	return ""
}

func sameVersion(a, b *azure.Blob) bool { return a != nil && b != nil && a.ETag == b.ETag }

func (m *nodeTable) setBlobLocked(n *node, b *azure.Blob, at time.Time) {
	if n.Live.at = at; n.Blob == b {
		return
	}
	same := sameVersion(n.Blob, b) && n.Blob.Name == b.Name
	if same && n.Blob.SameState(b) {
		return
	}
	n.Blob = b
	m.table.Save(n)
	if !same {
		n.Live.reader = nil
		m.versionChanged(n)
	}
}

// unsavedLocked says whether n is, or holds, a file that storage does not have yet.
func (m *nodeTable) unsavedLocked(n *node) bool {
	if !n.IsDir() {
		return n.Live.file != nil && n.Live.file.draft.State().Dirty
	}
	if n.IsLeaf() {
		return false
	}
	for file := range m.drafted {
		for above := file.Parent(); above != nil; above = above.Parent() {
			if above == n && m.unsavedLocked(file) {
				return true
			}
		}
	}
	return false
}

// bindLocked returns the node for e, which is what the tree says of a name in dir,
// or nil if the name is missing. It replaces a node of another version, unless
// that node is newer than e, is being changed, or may yet follow the new version.
func (m *nodeTable) bindLocked(dir *node, segment string, e tree.Entry) *node {
	n := dir.Child(segment)
	if n != nil {
		same := n.IsDir() && e.Dir || !n.IsDir() && sameVersion(n.Blob, e.Blob)
		switch {
		case e.At.Before(n.Live.at):
			return n
		case same:
			if e.At.After(n.Live.at) {
				n.Live.confirmed = false
			}
			m.setBlobLocked(n, e.Blob, e.At)
			return n
		case m.unsavedLocked(n), m.claims.busy(e.Name), m.replaying:
			return n
		case !e.Dir && m.worthCheckingLocked(n, e.Blob):
			m.requireCheckLocked(n)
			return n
		}
		m.table.Move(n, nil, "") // the reply tells the kernel
		m.table.Collect(n)
	}
	if !e.Exists() {
		return nil
	}
	n = &node{Ino: tree.Inode(e.Name, e.Blob), Type: syscall.S_IFDIR, Blob: e.Blob}
	if !e.Dir {
		n.Type = e.Blob.Meta.Attr().Mode & syscall.S_IFMT
	}
	n.Live.at, n.Live.unused = e.At, true
	m.table.Add(n, dir, segment)
	return n
}

// supersedeLocked takes the name away from a node that is out of date. Its open
// files go on, and the next lookup makes a new node. It returns a channel that is
// closed once the kernel has dropped the name, or nil.
func (m *nodeTable) supersedeLocked(n *node) <-chan struct{} {
	dir := n.Parent()
	if dir == nil {
		return nil
	}
	m.notifier.attr(n.ID)
	done := m.notifier.entry(name{n.ID, dir.ID, n.Name(), n.IsDir()})
	m.table.Move(n, nil, "")
	m.table.Collect(n)
	return done
}

// markStale is called when a request finds that n's blob has changed. The next
// lookup of its name asks storage.
func (m *Mount) markStale(n *node) {
	m.locked(func() {
		if name := m.blobNameLocked(n); name != "" && !n.Removed {
			m.tree.Invalidate(name)
		}
		if n.Live.at = (time.Time{}); !n.IsDir() && !m.unsavedLocked(n) {
			m.supersedeLocked(n)
		}
	})
}

// touchLocked notes that a directory's entries changed.
func touchLocked(dir *node) { dir.Live.touched = time.Now() }

// encode turns a file name into its blob segment.
func encode(name string) (string, error) {
	if len(name) > 255 {
		return "", syscall.ENAMETOOLONG
	}
	segment, err := azure.EncodeName(name)
	switch {
	case err != nil:
		return "", syscall.EINVAL
	case tree.Reserved(segment):
		return "", syscall.EPERM
	}
	return segment, nil
}
