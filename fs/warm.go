package fs

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"blobfused/azure"
	"blobfused/fs/internal/tree"
)

// Progress counts what Warm has fetched, of what it has found so far.
type Progress struct{ Files, Bytes, TotalFiles, TotalBytes int64 }

// Warm fills the cache with the files at or below path, which is relative to the root.
func (m *Mount) Warm(ctx context.Context, path string, report func(Progress)) error {
	e := tree.Entry{Name: strings.TrimSuffix(m.o.Scope.Prefix, "/"), Dir: true}
	for part := range strings.SplitSeq(path, "/") {
		if part == "" || part == "." {
			continue
		}
		segment, err := encode(part)
		if err != nil || part == ".." {
			return fmt.Errorf("%q is not a path in the mount", path)
		}
		e = tree.Entry{Name: strings.TrimPrefix(e.Name+"/"+segment, "/")}
	}
	if !e.Dir {
		var err error
		if e, _, err = m.tree.Lookup(ctx, e.Name); err != nil {
			return err
		} else if !e.Exists() {
			return fmt.Errorf("%q does not exist", path)
		}
	}
	w := &warming{Mount: m, report: report}
	w.group, ctx = errgroup.WithContext(ctx)
	w.group.SetLimit(64)
	w.group.Go(func() error { return w.visit(ctx, e) })
	return w.group.Wait()
}

type warming struct {
	*Mount
	group *errgroup.Group

	counting sync.Mutex
	progress Progress
	report   func(Progress)
}

func (w *warming) count(more Progress) Progress {
	w.counting.Lock()
	defer w.counting.Unlock()
	p := &w.progress
	*p = Progress{p.Files + more.Files, p.Bytes + more.Bytes, p.TotalFiles + more.TotalFiles, p.TotalBytes + more.TotalBytes}
	w.report(*p)
	return *p
}

func (w *warming) visit(ctx context.Context, e tree.Entry) error {
	if !e.Dir {
		return w.fetch(ctx, e.Blob)
	}
	for cursor := w.tree.List(strings.TrimPrefix(e.Name+"/", "/")); ; {
		entries, more, err := cursor.Next(ctx)
		for _, e := range entries {
			if e, _ = w.tree.Current(e); err == nil && e.Exists() {
				err = w.visit(ctx, e)
			}
		}
		if err != nil || !more {
			return err
		}
	}
}

func (w *warming) fetch(ctx context.Context, b *azure.Blob) error {
	if total := w.count(Progress{TotalFiles: 1, TotalBytes: b.Size}).TotalBytes; total > w.view.Capacity() {
		return fmt.Errorf("the files are larger than the cache (%d MiB); raise --cache-size-mb or warm less", w.view.Capacity()>>20)
	}
	w.group.Go(func() error {
		if err := w.view.Reader(b).Warm(ctx, func(bytes int64) { w.count(Progress{Bytes: bytes}) }); err != nil {
			return fmt.Errorf("%q: %w", b.Name, err)
		}
		w.count(Progress{Files: 1})
		return nil
	})
	return context.Cause(ctx)
}
