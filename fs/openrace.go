package fs

import (
	"context"
	"errors"
	"maps"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// This file orders an open against an unlink or a rename of this mount that takes
// the file's blob away. The kernel does not: it locks nothing between an open's
// LOOKUP and its OPEN. An OPEN that loses gets ESTALE, on which the kernel starts
// again, but only once. So the second try must win.

// reserveFor bounds a drop's wait for an OPEN, whose caller may in turn be waiting
// for the directory's lock.
const reserveFor = 250 * time.Millisecond

// beginDrop waits, briefly, for the opens that must win, and then keeps new ones
// off the file until the request ends.
func (c *call) beginDrop(n *node) error {
	done := make(chan struct{})
	for began := time.Now(); ; {
		awaited := false
		c.locked(func() {
			delete(c.retrying, c.header.Pid) // its open is over
			delete(n.Live.awaited, c.header.Pid)
			maps.DeleteFunc(n.Live.awaited, func(_ uint32, until time.Time) bool { return time.Now().After(until) })
			if awaited = len(n.Live.awaited) > 0 && time.Since(began) < outageAfter; !awaited {
				n.Live.dropping = done
			}
		})
		if !awaited {
			break
		}
		select {
		case <-time.After(time.Millisecond):
		case <-c.Done():
			return context.Cause(c)
		}
	}
	c.afterwards = append(c.afterwards, func() {
		if close(done); n.Live.dropping == done {
			n.Live.dropping = nil
		}
	})
	return nil
}

// betweenDrops runs do under Mount.mu, at a time when nobody is dropping the file.
func (c *call) betweenDrops(n *node, do func() error) (err error) {
	for {
		var dropping chan struct{}
		c.locked(func() {
			if dropping = n.Live.dropping; dropping == nil {
				err = do()
			}
		})
		if dropping == nil {
			return err
		}
		select {
		case <-dropping:
		case <-c.Done():
			return context.Cause(c)
		}
	}
}

// tryOpen runs an OPEN, and holds drops back meanwhile if it is a second try.
func (c *call) tryOpen(n *node, open func(second bool) error) error {
	pid, second := c.header.Pid, false
	c.locked(func() {
		if second = c.retryingLocked(); second {
			c.reserveLocked(n, outageAfter)
		}
	})
	err := open(second)
	c.locked(func() {
		if second {
			delete(n.Live.awaited, pid)
		}
		maps.DeleteFunc(c.retrying, func(other uint32, until time.Time) bool { return other == pid || time.Now().After(until) })
		if !second && errors.Is(err, syscall.ESTALE) {
			c.retrying[pid] = time.Now().Add(patience)
		}
	})
	return err
}

// lookupToOpen is lookup. For an open's second try, it also holds drops of the
// file back until the OPEN comes.
func (c *call) lookupToOpen(segment string, out *fuse.EntryOut) (*node, error) {
	n, err := c.lookup(segment, out)
	second := false
	c.locked(func() {
		// A missing name ends the open unless it has O_CREAT, which looks once more.
		if second = c.retryingLocked(); second && err != nil && time.Until(c.retrying[c.header.Pid]) > sameSyscall {
			c.retrying[c.header.Pid] = time.Now().Add(sameSyscall)
		}
	})
	if err != nil || !second || n.Type != syscall.S_IFREG {
		return n, err
	}
	err = c.betweenDrops(n, func() error {
		if n.Parent() == nil {
			return syscall.ESTALE
		}
		c.reserveLocked(n, reserveFor)
		return nil
	})
	if err == nil {
		return n, nil
	}
	if c.forget(n.ID, 1); !errors.Is(err, syscall.ESTALE) {
		return nil, err
	}
	// The kernel was checking the dropped file's name. Told of another, it asks again.
	return c.lookup(segment, out)
}

func (c *call) retryingLocked() bool { return time.Now().Before(c.retrying[c.header.Pid]) }

func (c *call) reserveLocked(n *node, wait time.Duration) {
	if n.Live.awaited == nil {
		n.Live.awaited = map[uint32]time.Time{}
	}
	n.Live.awaited[c.header.Pid] = time.Now().Add(wait)
}
