package fs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"blobfused/azure"
	"blobfused/cache"
	"blobfused/internal/fate"
)

// errnos is the one place where an error becomes an errno. The first match wins.
var errnos = []struct {
	err   error
	errno syscall.Errno
}{
	{syscall.EINTR, syscall.EINTR},
	{cache.ErrExists, syscall.EEXIST},
	{cache.ErrNoSpace, syscall.ENOSPC},
	{syscall.ENOSPC, syscall.ENOSPC},
	{syscall.EDQUOT, syscall.ENOSPC},
	{errReadOnly, syscall.EROFS},
	{errBusy, syscall.EBUSY},
	{azure.ErrFenced, syscall.EROFS},
	{azure.ErrChanged, syscall.ESTALE},
	{azure.ErrNotFound, syscall.ESTALE},
	{azure.ErrDenied, syscall.EACCES},
	{azure.ErrLeased, syscall.EBUSY},
	{azure.ErrImmutable, syscall.EPERM},
	{azure.ErrNotEmpty, syscall.ENOTEMPTY},
	{azure.ErrTooLarge, syscall.EFBIG},
	{azure.ErrBadName, syscall.ENAMETOOLONG},
}

// errnoOf passes a bare errno through. One that is wrapped came from the local
// disk, and says nothing about the caller's file.
func errnoOf(err error) syscall.Errno {
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // see above
		return errno
	}
	for _, known := range errnos {
		if errors.Is(err, known.err) {
			return known.errno
		}
	}
	return syscall.EIO
}

// onlyOnce is for the error of a call that changes storage by itself: a rename, a truncation
// by name, or a change of metadata. On ESTALE the kernel makes such a call again, which
// would undo a write that followed the first. So if the call may have landed, in this
// run or in an earlier worker's, ESTALE becomes EIO.
func (c *call) onlyOnce(err error) error {
	conflict, judged := errors.AsType[*azure.Conflict](err)
	mayHaveLanded := c.replayed() || judged && conflict.Fate != fate.Missed
	if err == nil || errnoOf(err) != syscall.ESTALE || !mayHaveLanded {
		return err
	}
	return fmt.Errorf("it may have taken effect, so it is not made again: %v", err) //nolint:errorlint // wrapping would give ESTALE
}

// lastError is a mount's last error, for `blobfused status`.
type lastError struct {
	mu   sync.Mutex
	text string
	at   time.Time
}

func (t *lastError) get() (string, time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text, t.at
}

// report logs the cause that an errno cannot carry.
func (m *Mount) report(op, name string, err error) {
	if errors.Is(err, syscall.EINTR) || errors.Is(err, context.Canceled) || errors.Is(err, azure.ErrNotEmpty) {
		return
	}
	text, t := fmt.Sprintf("%s: %v", op, err), &m.lastError
	if name != "" {
		text = fmt.Sprintf("%s %q: %v", op, name, err)
	}
	t.mu.Lock()
	repeated := t.text == text && time.Since(t.at) < time.Second
	if !repeated {
		t.text, t.at = text, time.Now()
	}
	t.mu.Unlock()
	if !repeated {
		m.o.Log.Error(op+" failed", "name", name, "error", err)
	}
}
