package cache

import (
	"context"
	"sync"
	"sync/atomic"

	"blobfused/azure"
	"blobfused/cache/internal/guess"
	"blobfused/cache/internal/room"
	"blobfused/cache/internal/sched"
	"blobfused/cache/internal/span"
	"blobfused/cache/internal/store"
)

// Scope says which mounts may replay or see one another's pending uploads.
type Scope struct {
	Prefix    string `json:"prefix,omitempty"`    // the subdirectory and a slash, if any
	Namespace string `json:"namespace,omitempty"` // a pod's
}

// View is one mount's use of a container's cache. It owns the transfers that
// run with that mount's credential.
type View struct {
	c      *Container
	client *azure.Client
	owner  string
	scope  Scope
	report func(error)
	flow   *sched.Flow

	account   *room.Account // of its drafts
	transfers atomic.Int64  // uploads, whose end may make room
	stalls    atomic.Int64  // uploads that gave up on storage

	ctx    context.Context
	cancel context.CancelFunc

	readsAll  atomic.Pointer[string] // the identity that has been shown to be allowed to read every blob
	downloads atomic.Int64           // queued or running
	cap       atomic.Int64           // on downloads, in bytes a second

	quietFiles atomic.Int64 // how many files have been read since the last download, or request for a proof

	walking sync.Mutex // comes after Reader.mu
	walk    guess.Walk

	mu      sync.Mutex // orders spawn against Close
	tasks   sync.WaitGroup
	donated map[store.File]span.Set // of the blobs that donate has had a part of
}

// View returns the view of the mount with the ID owner. report is told of
// faults in the cache that no call fails for.
func (c *Container) View(client *azure.Client, owner string, scope Scope, report func(error)) *View {
	v := &View{c: c, client: client, owner: owner, scope: scope, report: report, flow: c.disk.scheduler.Flow()}
	v.account = c.room.Open(v.shed)
	v.ctx, v.cancel = context.WithCancel(context.Background())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.views[v] = struct{}{}
	return v
}

// spawn runs task in the background. Once the view is closed it is not waited
// for, and ends at once because the context has.
func (v *View) spawn(task func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.ctx.Err() != nil {
		go task()
		return
	}
	v.tasks.Go(task)
}

// Close ends the view's transfers.
func (v *View) Close() {
	v.mu.Lock()
	v.cancel()
	v.mu.Unlock()
	v.tasks.Wait()
	v.account.Close()
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	delete(v.c.views, v)
}

// Capacity is the size of the cache in bytes.
func (v *View) Capacity() int64 { return v.c.limit.Load() }

// Records returns an ordered map in the container's index, for names and
// attributes that can be fetched again. All mounts of the container share it.
// It may be lost at any time, and takes at most half of the cache.
func (v *View) Records() store.Records { return v.c.store.Records(v.Capacity() / 2) }
