package azure

import (
	"bytes"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// bufferSize makes the cost of a system call small beside that of the copy.
const bufferSize = 256 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// conn is a connection that shows two things which net/http hides: how a reply
// spelt its header names, and whether an upload is still leaving the machine.
type conn struct {
	net.Conn
	socket syscall.Conn
	head   atomic.Pointer[bytes.Buffer] // if set, gets the next reply's head
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if head := c.head.Load(); head != nil {
		head.Write(p[:n])
		if bytes.Contains(head.Bytes(), []byte("\r\n\r\n")) {
			c.head.Store(nil)
		}
	}
	return n, err
}

// ReadFrom sends a request's body through a pooled buffer, where io.Copy would
// allocate a small one.
func (c *conn) ReadFrom(r io.Reader) (int64, error) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	return io.CopyBuffer(struct{ io.Writer }{c.Conn}, r, buffer[:])
}

// queued returns the bytes that the peer has yet to acknowledge, or 0 if the
// kernel does not say.
func (c *conn) queued() (n int) {
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	}
	return n
}
