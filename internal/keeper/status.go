package keeper

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"blobfused/internal/control"
	"blobfused/internal/fuseconn"
)

// reportTimeout is how long a status waits for the worker's part.
const reportTimeout = 5 * time.Second

// Paths implements control.Keeper.
func (k *Keeper) Paths() (paths []string) {
	for _, m := range k.selectMounts(anyMount) {
		paths = append(paths, m.path)
	}
	return slices.Compact(paths)
}

// Status implements control.Keeper. It answers without a worker too.
func (k *Keeper) Status(ctx context.Context) (control.Status, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, reportTimeout, errors.New("the worker does not answer"))
	defer cancel()
	var report control.Report
	workerErr := k.withWorker(ctx, func(w *worker) (err error) {
		report, err = w.Report(ctx)
		return err
	})
	entries, err := fuseconn.Mounts()
	if err != nil {
		return control.Status{}, err
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	s := control.Status{
		PID: os.Getpid(), Version: k.version, Binary: k.Binary, Started: k.Started,
		Log: k.logPlace, MetricsAddress: k.metrics,
		Upgrades: k.Upgrades, WorkerRestarts: k.Restarts, LastRestart: k.LastRestart,
		// Empty rather than nil, so that JSON has lists and not null.
		Mounts:   []control.MountStatus{},
		Caches:   append([]control.CacheReport{}, report.Caches...),
		Journal:  append([]control.JournalEntry{}, report.Journal...),
		Requests: report.Requests,
	}
	if s.Requests == nil {
		s.Requests = map[string]uint64{}
	}
	if k.worker != nil {
		s.WorkerPID = k.worker.pid
	}
	if workerErr != nil {
		s.WorkerError = workerErr.Error()
	}
	for _, m := range k.selectLocked(anyMount) {
		s.Mounts = append(s.Mounts, k.describe(m, report.Mounts[m.id], entries))
	}
	return s, nil
}

func (k *Keeper) describe(m *mount, report control.MountReport, entries []fuseconn.Entry) control.MountStatus {
	c := m.config
	s := control.MountStatus{
		ID: m.id, Path: m.path, Account: c.Account, Container: c.Container, Subdirectory: c.Subdirectory,
		ReadOnly: c.ReadOnly, WriteBack: c.WriteBack, Exclusive: c.Exclusive, Since: m.since, MountReport: report,
	}
	if c.Pod != nil {
		s.Pod, s.Namespace = c.Pod.Name, c.Pod.Namespace
	}
	if m.failure != nil {
		s.LastError = m.failure.Error()
	}
	switch {
	case m.phase == mounting:
		s.State = control.StateMounting
	case m.phase == draining || m.connected.Err() != nil:
		s.State = control.StateDraining
	case m.servedBy == nil || m.servedBy != k.worker:
		s.State = control.StateRecovering
	case !slices.ContainsFunc(entries, func(e fuseconn.Entry) bool { return e.Path == m.path && e.Dev == m.conn.Dev }):
		s.State = control.StateDetached
	default:
		s.State = control.StateMounted
	}
	return s
}
