package fuseconn

import "github.com/hanwen/go-fuse/v2/fuse"

// minDirectRead is the size from which a copy costs more than a system call.
const minDirectRead = 32 << 10

// directReads answers large reads straight from the file system's memory, instead of
// copying them to the in-flight file first. A read is harmless to run again, so a new
// worker needs no record of the reply.
type directReads struct {
	fuse.RawFileSystem
	server *Server
}

// vector is a fuse.ReadResult that is made of slices, as go-fuse knows them.
type vector interface {
	Slices() ([][]byte, fuse.Status)
}

func (d directReads) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	result, status := d.RawFileSystem.Read(cancel, in, buf)
	v, ok := result.(vector)
	if !ok || !status.Ok() || result.Size() < minDirectRead {
		return result, status
	}
	defer result.Done()
	parts, status := v.Slices()
	if !status.Ok() {
		return nil, status
	}
	header := fuse.OutHeader{Length: uint32(outHeaderSize + result.Size()), Unique: in.Unique &^ Replayed}
	reply := append([][]byte{bytesOf(&header)}, parts...)
	d.server.reply(opRead, reply...)
	// The kernel ignores this second reply, unless the first failed.
	return nil, fuse.EIO
}
