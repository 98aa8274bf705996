package fuseconn

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Conn is the keeper's hold on a connection. It lasts while either the keeper
// or a worker has Device open. After Close its methods do nothing.
type Conn struct {
	Device   *os.File
	Inflight *os.File
	Dev      uint64 // the filesystem's st_dev
}

// Inherit takes over descriptors that were kept across exec. No worker may be running.
func Inherit(device, inflight int, dev uint64) *Conn {
	// os.NewFile gives a non-blocking descriptor to the poller, which would then
	// wake the keeper for every request.
	_ = unix.SetNonblock(device, false)
	unix.CloseOnExec(device)
	unix.CloseOnExec(inflight)
	return &Conn{os.NewFile(uintptr(device), devicePath), os.NewFile(uintptr(inflight), "inflight"), dev}
}

// Close gives up the hold.
func (c *Conn) Close() {
	_ = c.Device.Close()
	_ = c.Inflight.Close()
}

func (c *Conn) poll() int16 {
	events := int16(unix.POLLERR)
	if raw, err := c.Device.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { events = poll(int(fd)) })
	}
	return events
}

// Ended reports whether the kernel has ended the connection.
func (c *Conn) Ended() bool { return c.poll()&unix.POLLERR != 0 }

// inspect calls f with a fresh mapping of the in-flight file.
func (c *Conn) inspect(f func(*inflight)) error {
	t, err := mapInflight(c.Inflight)
	if err != nil {
		return err
	}
	defer t.unmap()
	f(t)
	return nil
}

// holds reports whether a request that match selects is in flight.
func (c *Conn) holds(match func(op uint32) bool) (found bool) {
	_ = c.inspect(func(t *inflight) {
		for _, s := range t.all {
			found = found || s.received() && match(s.header().Opcode)
		}
	})
	return found
}

// Written reports whether a file has ever been opened for writing.
func (c *Conn) Written() (written bool) {
	_ = c.inspect(func(t *inflight) { written = t.written.Load() })
	return written
}

// Blame records that a worker crashed with the present requests in flight.
func (c *Conn) Blame() error {
	return c.inspect(func(t *inflight) {
		for _, s := range t.all {
			if s.received() {
				s.strikes.Add(1)
			}
		}
	})
}

// Pause stops the present worker from reading, for good, and waits until it has
// answered what it has read or ctx ends.
func (c *Conn) Pause(ctx context.Context) {
	_ = c.inspect(func(t *inflight) { t.paused.Store(true) })
	settle(ctx, func() bool { return c.holds(expectsReply) })
}

// AwaitWrites waits until the worker has taken the pages that the kernel is
// writing back, or ctx ends. syncfs only starts those writes.
func (c *Conn) AwaitWrites(ctx context.Context) {
	settle(ctx, func() bool {
		return c.poll() == unix.POLLIN || c.holds(func(op uint32) bool { return op == opWrite })
	})
}

// settle waits until busy has been false several times in a row, as a request
// can slip between two looks.
func settle(ctx context.Context, busy func() bool) {
	for calm := 0; calm < 3 && ctx.Err() == nil; calm++ {
		if busy() {
			calm = -1
		}
		time.Sleep(time.Millisecond)
	}
}

// Refuse fails the requests that wait, while no worker serves the connection.
// It leaves WRITE and RELEASE for the next worker, which would otherwise publish
// a file with a write missing, or hold one open for ever.
func (c *Conn) Refuse() error {
	raw, err := c.Device.SyscallConn()
	if err != nil {
		return err
	}
	return c.inspect(func(t *inflight) {
		_ = raw.Control(func(fd uintptr) { t.refuse(int(fd)) })
	})
}

func (t *inflight) refuse(device int) {
	if t.initLen.Load() == 0 || unix.SetNonblock(device, true) != nil {
		return
	}
	refuse := func(s *slot) {
		in := s.header()
		if s.received() && expectsReply(in.Opcode) {
			if s.replyLen.Load() > 0 || in.Opcode == opWrite || in.Opcode == opRelease {
				return
			}
			_, _ = unix.Write(device, bareReply(in.Unique, fuse.EIO))
		}
		t.release(s)
	}
	for _, s := range t.all {
		refuse(s)
	}
	for range maxSlots { // callers that retry at once must not keep the keeper here
		s, err := t.read(device)
		if err == nil {
			refuse(s)
		} else if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
