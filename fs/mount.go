// Package fs answers the kernel's FUSE requests for a mount.
//
// A node stands for one version of a blob. A change made through this mount
// moves the node to the new version. After anyone else's change the node is
// superseded: it loses its name, so open files keep their version and the next
// lookup makes a new node. The exception is an open file whose bytes the new
// version is proved to hold, which follows it (follow.go). A file that is being
// written has a draft, which stands in for its blob until it is uploaded.
//
// A Mount is made of parts that each own some state:
//
//   - nodeTable has the nodes, and the lock that guards them (nodetable.go).
//   - drafts decides when a draft is uploaded, kept or discarded (drafts.go).
//   - claims orders the operations on one name (claim.go).
//   - notifier tells the kernel to drop what it has cached (notify.go).
//   - dirRenames finishes directory renames that were cut short (dirrenames.go).
//
// Each request runs as a call (call.go), which is also its context. The mounts
// of one container apply each other's changes (peers.go).
//
// The kernel's view (nodes, lookup counts, handles) is in an inode table that
// outlives the worker. A request that a dead worker had begun is run again
// with the replayed bit set, so every handler must be safe to repeat.
//
// docs/architecture.md has the lock order.
package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs/internal/tree"
	"blobfused/fs/internal/upload"
)

// Capabilities are the kernel features that a mount needs beside go-fuse's.
// CAP_HANDLE_KILLPRIV_V2 spares each write a GETXATTR, and leaves it to us to
// clear the setuid bit.
//
// CAP_ATOMIC_O_TRUNC must stay off. The kernel sends OPEN without the inode's
// lock, so an append in flight would land at the old end, after a hole.
const Capabilities = fuse.CAP_HANDLE_KILLPRIV_V2

// Options describe one mount.
type Options struct {
	ID    string
	Scope cache.Scope

	ReadOnly, WriteBack, AllowOther    bool
	Timeout, AttrTimeout, EntryTimeout time.Duration
	UID, GID, Umask                    *uint32 // override what is stored

	FlushInterval time.Duration // if above 0, how often an open file that only grows is committed

	Synchronous bool // it is mounted with -o sync

	// Immutable is for a read-only mount on which nothing expires. It overrides the timeouts.
	Immutable bool
	// NegativeTimeout is how long a missing name is remembered; nil means 5 s.
	NegativeTimeout *time.Duration
	// TrustListings lets a listing answer for as long as Timeout, as it does under a Lease.
	TrustListings bool
	// Filter, on a read-only mount, is an expression that picks the files to show, as for --filter.
	Filter string

	Lease   *azure.Lease // of an exclusive mount
	Resumed bool         // an earlier worker served it
	Log     *slog.Logger
}

// Mount is the file system of one mount. It outlasts its kernel connection, for
// as long as it has uploads.
type Mount struct {
	*nodeTable
	*drafts
	renames *dirRenames[*cache.Rename]

	group  *group
	client *azure.Client
	view   *cache.View
	tree   *tree.Tree

	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	listings  listings
	lastError lastError

	disconnected atomic.Bool
	afterReplay  []func() // release what was held for replayed requests; mu guards it
}

// NewMount loads the mount from table, which is empty for a new one.
func (s *Shared) NewMount(client *azure.Client, container *cache.Container, table *os.File, o Options) (*Mount, error) {
	if o.Immutable {
		const forever = 100 * 365 * 24 * time.Hour
		o.ReadOnly, o.TrustListings, o.NegativeTimeout = true, true, new(forever)
		o.Timeout, o.AttrTimeout, o.EntryTimeout = forever, forever, forever
	}
	names, err := treeOptions(o)
	if err != nil {
		return nil, err
	}
	nodes, err := openNodeTable(table, o, time.Now)
	if err != nil {
		return nil, err
	}
	m := &Mount{nodeTable: nodes, client: client}
	nodes.noOpens = o.Immutable && mayRefuseOpens()
	if o.Resumed && o.ReadOnly {
		mayRefuseOpens() // guards the worker, in case an earlier release has refused them already
	}
	nodes.resized, nodes.versionChanged = s.count, m.versionChangedLocked
	nodes.saveFailed = func(err error) {
		m.report("save", "", fmt.Errorf("the inode table, which a new worker needs: %w", err))
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.view = container.View(client, o.ID, o.Scope, func(err error) { m.report("cache", "", err) })
	m.drafts = &drafts{nodeTable: nodes, capacity: m.view.Capacity}
	m.uploads = upload.New(upload.Options[*node]{Run: m.runScheduled, Silent: m.silent, Interval: o.FlushInterval})
	m.renames = newDirRenames(m.finishRename, m.silent)
	m.group = s.groupOf(container)
	if o.Immutable {
		names.Records = m.view.Records()
	}
	m.tree = tree.New(client, m.group.changes, names)
	s.add(m)
	if o.Resumed {
		m.locked(m.loadFollowersLocked)
		m.resume()
	}
	return m, nil
}

// Start readies a new mount. It reads the root's attributes, and waits briefly for
// the uploads that an earlier supervisor left pending in this scope.
func (m *Mount) Start(ctx context.Context) {
	const patience = 3 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var detecting sync.WaitGroup
	detecting.Go(func() { m.client.Hierarchical(ctx) }) // or the first lookup would wait for this
	m.refreshRoot(ctx)
	detecting.Wait()
	_ = m.Replay(ctx) // what is unfinished goes on in the background, and failures are logged
}

// FileSystem returns the handlers for the mount's connection.
func (m *Mount) FileSystem() fuse.RawFileSystem { return ops{fuse.NewDefaultRawFileSystem(), m} }

// ops holds the FUSE handlers. What it does not override answers ENOSYS, for
// which the kernel has a fallback of its own.
type ops struct {
	fuse.RawFileSystem
	*Mount
}

// writable refuses a change that the mount may not make.
func (m *Mount) writable() error {
	switch {
	case m.o.ReadOnly:
		return errReadOnly
	case m.o.Lease != nil && m.o.Lease.Admit(m.ctx) != nil:
		return azure.ErrFenced
	}
	return nil
}

// Drain closes every open file, and waits for the uploads. Call it once the
// connection has ended. It fails if storage refused one.
func (m *Mount) Drain(ctx context.Context) error {
	m.locked(func() {
		if !m.draining {
			m.listings.closeAll()
			m.endReplayLocked()
			m.drainLocked()
		}
	})
	awaitRenames := m.renames.hasten()
	var refusal error
	err := m.await(ctx, func() bool {
		refusal = m.refusal
		return len(m.drafted) == 0
	})
	return cmp.Or(err, awaitRenames(ctx), refusal)
}

// silent reports whether storage has not answered for outageAfter. A call that can
// be served without storage then stops waiting for it.
func (m *Mount) silent() bool { return m.client.Silence() >= outageAfter }

// spawnLocked runs a task that Close waits for.
func (m *Mount) spawnLocked(task func()) {
	if m.ctx.Err() == nil {
		m.tasks.Go(task)
	}
}

// Close ends the mount's work. What is not uploaded stays in the journal.
func (m *Mount) Close() {
	m.locked(m.cancel)
	m.group.shared.remove(m)
	m.uploads.Close()
	m.renames.retries.Close()
	m.tasks.Wait()
	m.view.Close()
	var counted int
	m.locked(func() { counted = m.counted })
	m.group.shared.count(-counted)
}

// Status describes a mount.
type Status struct {
	Pending, Nodes int
	LastError      string
	LastErrorTime  time.Time
}

// Status describes the mount. It sends no request.
func (m *Mount) Status() (s Status) {
	m.locked(func() { s.Pending, s.Nodes = m.pendingLocked()+m.renames.count(), m.table.Len() })
	s.LastError, s.LastErrorTime = m.lastError.get()
	return s
}

// View returns the mount's view of the cache, through which `blobfused recover`
// reads the unchanged parts of a kept file.
func (m *Mount) View() *cache.View { return m.view }

var errReadOnly = errors.New("the mount is read-only")
