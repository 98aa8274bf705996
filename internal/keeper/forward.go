package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"blobfused/internal/config"
	"blobfused/internal/control"
)

// Recover implements control.Keeper.
func (k *Keeper) Recover(ctx context.Context, action control.RecoverAction, entryID string, out *os.File) error {
	if out != nil {
		defer out.Close()
	}
	done, err := k.admit()
	if err != nil {
		return err
	}
	defer done()
	waiting, cancel := context.WithTimeoutCause(ctx, refuseAfter, errSlow)
	defer cancel()
	w, err := k.readyWorker(waiting)
	if err != nil {
		return err
	}
	// Only once: a second export would add to the bytes of the first.
	if err = w.Recover(ctx, action, entryID, out); errors.Is(err, control.ErrDisconnected) {
		return errors.New("the worker was replaced meanwhile; try again")
	} else if err == nil {
		k.log.Info("recovered a journal entry", "action", action, "entry", entryID)
	}
	return err
}

// Warm implements control.Keeper.
func (k *Keeper) Warm(ctx context.Context, path string, progress func(control.WarmProgress)) error {
	done, err := k.admit()
	if err != nil {
		return err
	}
	defer done()
	around := k.selectMounts(func(m *mount) bool { return m.phase == live && config.Within(path, m.path) })
	if len(around) == 0 {
		return errors.New("it is not in one of this supervisor's mounts")
	}
	m := around[len(around)-1] // the innermost
	relative, err := filepath.Rel(m.path, path)
	if err != nil {
		return fmt.Errorf("find it in %s: %w", m.path, err)
	}
	return k.withMount(ctx, m, func(w *worker) error { return w.Warm(ctx, m.id, relative, progress) })
}
