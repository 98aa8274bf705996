package fuseconn

import (
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"
)

var errPaused = errors.New("the keeper has paused the connection")

// reader takes requests from the device for the goroutine whose turn it is.
type reader struct {
	server *Server
	slot   *slot
	err    error
}

// next waits for a request. try is r.try, bound once so that no call allocates.
func (r *reader) next(try func(uintptr) bool) (*slot, error) {
	for {
		if err := r.server.conn.Read(try); err != nil {
			return nil, err
		}
		switch {
		case r.err == nil:
			return r.slot, nil
		case errors.Is(r.err, unix.ENODEV), errors.Is(r.err, unix.ECONNABORTED), errors.Is(r.err, io.EOF):
			return nil, r.err
		case errors.Is(r.err, errPaused), errors.Is(r.err, errNoSlot), errors.Is(r.err, unix.EINTR), errors.Is(r.err, unix.ENOENT):
			time.Sleep(retryDelay)
		default:
			r.server.log.Error("cannot read a FUSE request", "error", r.err)
			time.Sleep(time.Second)
		}
	}
}

// try reads without waiting, and returns false if there is nothing to read.
func (r *reader) try(fd uintptr) bool {
	if r.server.table.paused.Load() {
		r.err = errPaused
		return true
	}
	r.slot, r.err = r.server.table.read(int(fd))
	return !errors.Is(r.err, unix.EAGAIN)
}

// read moves the next request from a non-blocking device into a slot. No slot is
// held while waiting, and none gets pages before there is a request for it.
func (t *inflight) read(device int) (*slot, error) {
	s, err := t.take()
	if err != nil {
		return nil, err
	}
	need := smallRequest
	if t.written.Load() {
		need = requestOffset + readSize
	}
	if s.faulted < need && poll(device) == 0 {
		t.putBack(s)
		return nil, unix.EAGAIN
	}
	s.fault(need)
	n, err := unix.Read(device, s.buffer())
	if err == nil && n < inHeaderSize {
		err = io.EOF
	}
	if err != nil {
		t.release(s)
		return nil, err
	}
	return s, nil
}

// poll returns POLLIN if a request waits, and POLLERR if the connection has ended.
func poll(device int) int16 {
	fds := []unix.PollFd{{Fd: int32(device), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents
		}
	}
}
