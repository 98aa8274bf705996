package worker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"

	"golang.org/x/time/rate"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/fs"
	"blobfused/internal/config"
	"blobfused/internal/control"
)

// bytesPerMegabit is the unit of --cap-mbps-read, as blobfuse2 counts it.
const bytesPerMegabit = 1 << 20 / 8

func (w *worker) Prepare(ctx context.Context, a control.Attachment, table, counters *os.File) error {
	c := a.Mount
	m := &mount{id: a.ID, path: c.Path, scope: scopeOf(c), writable: !c.ReadOnly, table: table, tasks: newTasks()}
	m.log = withLevel(w.log, c.LogLevel).With("mount", c.Path)
	m.openMeter(counters)
	if err := w.assemble(ctx, m, a); err != nil {
		m.close(context.WithoutCancel(ctx))
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.mounts[a.ID] = m
	return nil
}

// assemble gives m its parts. If it fails, m.close releases those that it got.
func (w *worker) assemble(ctx context.Context, m *mount, a control.Attachment) (err error) {
	if w.startErr != nil {
		return w.startErr
	}
	c := a.Mount
	if m.client, err = w.newClient(c, m); err != nil {
		return err
	}
	if !a.Resumed {
		if err := m.client.Check(ctx, m.scope.Prefix); err != nil {
			return err
		}
	}
	if m.container, err = w.disk.Open(placeOf(c, w.settings), a.Resumed); err != nil {
		return err
	}
	if c.Exclusive {
		if m.lease, err = m.client.Exclusive(ctx, m.scope.Prefix, a.ID, holder(c), c.ExclusiveWait, a.Resumed); err != nil {
			return err
		}
	}
	m.fs, err = w.shared.NewMount(m.client, m.container, m.table, fs.Options{
		ID: a.ID, Scope: m.scope, ReadOnly: c.ReadOnly, WriteBack: c.WriteBack, AllowOther: c.AllowOther,
		Timeout: c.Timeout, AttrTimeout: c.AttrTimeout, EntryTimeout: c.EntryTimeout, UID: c.UID, GID: c.GID, Umask: c.Umask,
		NegativeTimeout: c.NegativeTimeout, TrustListings: c.TrustListings, Immutable: c.Immutable, Filter: c.Filter,
		FlushInterval: c.FlushInterval, Synchronous: slices.Contains(c.KernelFlags, "sync"),
		Lease: m.lease, Resumed: a.Resumed, Log: m.log,
	})
	if err != nil {
		return err
	}
	m.fs.View().CapDownloads(c.CapMbpsRead*bytesPerMegabit, c.CapIOPS)
	if !a.Resumed {
		m.fs.Start(ctx)
		if c.Preload {
			go m.preload()
		}
	}
	return nil
}

func (w *worker) Renew(ctx context.Context, id string, c config.Mount) error {
	m, _, err := w.find(id)
	if err != nil {
		return err
	}
	client, err := w.newClient(c, m)
	if err == nil {
		err = client.Check(ctx, m.scope.Prefix)
	}
	if err == nil {
		m.client.Adopt(client)
	}
	return err
}

func (w *worker) newClient(c config.Mount, m *mount) (*azure.Client, error) {
	var pace azure.Pacer
	if c.CapIOPS > 0 {
		pace = rate.NewLimiter(rate.Limit(c.CapIOPS), int(c.CapIOPS)/10+1)
	}
	return w.pool.Client(azure.Options{
		Endpoint: c.Endpoint, Account: c.Account, Container: c.Container, Credential: azure.Credential(c.Credential),
		Hierarchical: c.Hierarchical, Proxy: c.Proxy, CACerts: c.CACerts, Untrusted: c.Pod != nil, Log: m.log, Meter: m.meter,
		Tier: c.Tier, UpdateMD5: c.UpdateMD5, ValidateMD5: c.ValidateMD5, PreserveACL: c.PreserveACL, Pace: pace, Telemetry: c.Telemetry,
	})
}

// placeOf says which cache a mount uses. Blobs under different encryption keys never share one.
func placeOf(c config.Mount, defaults control.WorkerSettings) cache.Place {
	place := cache.Place{
		Endpoint: c.Endpoint, Account: c.Account, Container: c.Container, Untrusted: c.Pod != nil && c.CacheRoot != "",
		Root: cmp.Or(c.CacheRoot, defaults.CacheRoot), Limit: cmp.Or(c.CacheSize, defaults.CacheSize),
		HardLimit: c.HardLimit, Volume: c.Pod != nil,
	}
	if key := c.Credential.EncryptionKey; key != "" {
		place.KeyID = fmt.Sprintf("%.8x", sha256.Sum256([]byte("blobfused cache "+key)))
	}
	return place
}

// scopeOf says whose pending uploads a mount may finish: those of mounts with an equal scope.
func scopeOf(c config.Mount) (scope cache.Scope) {
	if c.Subdirectory != "" {
		scope.Prefix = c.Subdirectory + "/"
	}
	if c.Pod != nil {
		scope.Namespace = cmp.Or(c.Pod.Namespace, "?") // never the same scope as the host's
	}
	return scope
}

// holder is what another node is told when it finds the lease taken.
func holder(c config.Mount) string {
	host, _ := os.Hostname()
	if c.Pod != nil {
		return fmt.Sprintf("host %s, pod %s/%s", host, c.Pod.Namespace, c.Pod.Name)
	}
	return fmt.Sprintf("host %s, mount %s", host, c.Path)
}
