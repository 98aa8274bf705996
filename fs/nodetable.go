package fs

import (
	"os"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/cache"
	"blobfused/fs/internal/inode"
)

// nodeTable owns what the kernel holds of a mount: the nodes, their names and
// their attributes. It sends no request to storage. A method whose name ends in
// Locked needs mu.
type nodeTable struct {
	o       Options
	now     func() time.Time
	started time.Time
	noOpens bool // OPEN is refused, so files have no handles

	claims   claims
	notifier notifier

	// These two are called without mu.
	resized    func(grown int) // the number of nodes changed
	saveFailed func(error)     // the table's memory file could not be written

	versionChanged func(*node) // called under mu when a node gets another version

	mu      sync.Mutex // release it with unlock, which saves the table
	table   *inode.Table[live]
	counted int                // nodes, as last told to resized
	lookups uint64             // counts the nodes given to the kernel
	drafted map[*node]struct{} // the nodes that have a draft
	retries retries

	directWrites []*directWrite

	replaying bool      // a dead worker's requests have yet to run again, so storage may be ahead of the nodes
	seesOpens bool      // the kernel sends OPEN, so a node without handles is not open
	droppedAt time.Time // when the kernel last dropped all unused nodes
}

type node = inode.Node[live]

// live is the part of a node that is not saved for the next worker. nodeTable.mu guards it.
type live struct {
	at          time.Time // when Blob was last known to be current
	asked       time.Time // when storage was last asked for a directory's refresh
	touched     time.Time // a directory's mtime, which moves with its children in memory only
	ctime       time.Time
	kernelMtime time.Time // the last that the kernel sent from its writeback cache; see writecache.go

	lastLookup uint64 // nodeTable.lookups when the kernel last got this node; pruning takes the oldest first
	reader     *cache.Reader
	confirmed  bool          // an open for reading has checked Blob, later than the time in at
	removal    chan struct{} // closed when the unlink or rename that is removing its blob ends
	justAsked  bool          // the last LOOKUP came from storage, and no OPEN has followed
	answer     *cache.Answer // what storage said for the last open for writing, until a draft takes it
	justMissed string        // the name that the last LOOKUP in this directory missed, if storage said so
	retriedAs  string        // the name under which an open's second try may have found it
	writers    writers
	file       *draftState
	follower   *follower
	unused     bool // made by this worker, and never opened or read, so the kernel has no page of it
}

// openNodeTable loads the table in file, which is empty for a new mount.
func openNodeTable(file *os.File, o Options, now func() time.Time) (*nodeTable, error) {
	table, err := inode.Open[live](file)
	if err != nil {
		return nil, err
	}
	return &nodeTable{
		o: o, now: now, started: now(), table: table, drafted: map[*node]struct{}{},
		resized: func(int) {}, saveFailed: func(error) {}, versionChanged: func(*node) {},
	}, nil
}

// unlock saves the table before it releases mu, so that a new worker knows
// whatever a reply is about to tell the kernel.
func (m *nodeTable) unlock() {
	err := m.table.Flush()
	grown := m.table.Len() - m.counted
	m.counted += grown
	m.mu.Unlock()
	if err != nil {
		m.saveFailed(err)
	}
	if grown != 0 {
		m.resized(grown)
	}
}

// locked runs f under mu.
func (m *nodeTable) locked(f func()) {
	m.mu.Lock()
	defer m.unlock()
	f()
}

// replyEntryLocked fills in an entry reply for n, and raises n's lookup count.
func (m *nodeTable) replyEntryLocked(n *node, out *fuse.EntryOut) {
	m.lookups++
	n.Live.lastLookup, n.Live.justAsked = m.lookups, false
	m.table.Hold(n)
	m.describeLocked(n, out)
}

func (m *nodeTable) describeLocked(n *node, out *fuse.EntryOut) {
	out.NodeId = n.ID
	m.attrLocked(n, &out.Attr)
	left := m.ttlLocked(n)
	out.SetAttrTimeout(min(left, m.o.AttrTimeout))
	out.SetEntryTimeout(min(left, m.o.EntryTimeout))
}

// ttlLocked returns how long the kernel may cache n. That is what is left of the
// mount's timeout, so that the kernel's cache does not add to the age of ours.
func (m *nodeTable) ttlLocked(n *node) time.Duration {
	if n.Live.at.IsZero() || mustCheck(n) || isGrowing(n) {
		return 0
	}
	return max(0, m.o.Timeout-m.now().Sub(n.Live.at))
}
