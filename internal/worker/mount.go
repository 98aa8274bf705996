package worker

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs"
	"blobfused/internal/fuseconn"
)

// mount is a prepared mount.
type mount struct {
	id    string
	place cache.Place
	scope cache.Scope
	rw    bool
	log   *slog.Logger

	client    *azure.Client
	container *cache.Container
	lease     *azure.Lease
	table     *os.File
	fs        *fs.Mount

	server *fuseconn.Server // guarded by worker.mu
	ending sync.Once
}

// close releases whatever the mount has been given so far.
func (m *mount) close(ctx context.Context) {
	if m.fs != nil {
		m.fs.Close()
	}
	if m.lease != nil {
		ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
		defer cancel()
		if err := m.lease.Release(ctx); err != nil {
			m.log.Warn("the lease is left to expire", "error", err)
		}
	}
	if m.container != nil {
		m.container.Close()
	}
	_ = m.table.Close() // a memory file
}
