package fuseconn

import (
	"errors"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// NotifySyscall is the system call that notifications use and replies do not.
// It tells the keeper that a dead worker's last thread is harmless.
const NotifySyscall = unix.SYS_WRITEV

// minorPrune is the protocol version (Linux 6.18) that added FUSE_NOTIFY_PRUNE.
const minorPrune = 45

// InvalidateAttr makes the kernel ask again for a node's attributes. Like every
// notification it may wait for requests in flight, so no handler may call it.
func (s *Server) InvalidateAttr(node uint64) error {
	return s.notify(fuse.NOTIFY_INVAL_INODE, bytesOf(&fuse.NotifyInvalInodeOut{Ino: node, Off: -1}), nil)
}

// InvalidateEntry makes the kernel look up a name again.
func (s *Server) InvalidateEntry(parent uint64, name string) error {
	out := fuse.NotifyInvalEntryOut{Parent: parent, NameLen: uint32(len(name))}
	return s.notify(fuse.NOTIFY_INVAL_ENTRY, bytesOf(&out), append([]byte(name), 0))
}

// Prune asks the kernel to forget those of the nodes that nothing uses. It
// returns errors.ErrUnsupported on a kernel that cannot.
func (s *Server) Prune(nodes []uint64) error {
	if s.minor.Load() < minorPrune {
		return errors.ErrUnsupported
	}
	if len(nodes) == 0 {
		return nil
	}
	list := unsafe.Slice((*byte)(unsafe.Pointer(&nodes[0])), 8*len(nodes))
	return s.notify(fuse.NOTIFY_PRUNE, bytesOf(&fuse.NotifyPruneOut{Count: uint32(len(nodes))}), list)
}

// notify returns ENOENT if the kernel does not know what it names.
func (s *Server) notify(code int32, body, payload []byte) (err error) {
	if !s.enter() {
		return unix.ENODEV
	}
	defer s.busy.RUnlock()
	head := fuse.OutHeader{Length: uint32(outHeaderSize + len(body) + len(payload)), Status: -code}
	closed := s.conn.Control(func(fd uintptr) {
		_, err = unix.Writev(int(fd), [][]byte{bytesOf(&head), body, payload})
	})
	if closed != nil {
		return closed
	}
	return err
}
