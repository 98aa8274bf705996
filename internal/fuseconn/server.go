// Package fuseconn mounts, serves, takes over and unmounts a FUSE connection.
//
// The keeper holds two files for each connection: the /dev/fuse descriptor and
// a memory file of requests in flight. The worker reads each request straight
// into that file and builds the reply beside it, unless that is to a large read.
// Whenever the worker dies, the next one finds there every request that the kernel
// still waits for: it sends the replies that were complete, and runs the other
// requests again. Nothing depends on FUSE_NOTIFY_RESEND, which older kernels lack.
//
// One goroutine at a time reads. It hands that turn to another and handles the
// request itself, so a handler may block for as long as it needs. Only for a
// small write does it keep the turn, unless that write is slow (turn.go). An idle
// connection is one goroutine parked in the runtime's poller.
package fuseconn

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	// maxBackground bounds the read-ahead and write-back requests that the
	// kernel has outstanding.
	maxBackground = 64
	// retryDelay paces the rare waits that have no event to wait for.
	retryDelay = 2 * time.Millisecond
)

// Options configures Serve.
type Options struct {
	Log          *slog.Logger
	Capabilities uint64 // asked for beside go-fuse's defaults
}

// Server answers one connection.
type Server struct {
	log      *slog.Logger
	protocol *fuse.ProtocolServer
	device   *os.File
	conn     syscall.RawConn
	table    *inflight

	turn    chan struct{}  // hands the turn to read to a spare goroutine
	spares  atomic.Int32   // goroutines waiting on turn
	held    atomic.Uint64  // odd while a handler holds the turn; see handleInTurn
	watched atomic.Bool    // watchTurn is running
	readers sync.WaitGroup // every goroutine that touches the table

	minor       atomic.Uint32 // the kernel's protocol version; 0 until INIT
	initialized chan struct{}
	replayed    chan struct{}
	counts      [len(opNames)]atomic.Uint64

	busy     sync.RWMutex // read-held by each handler and notification; see enter
	done     chan struct{}
	endOnce  sync.Once
	stopOnce sync.Once
}

// Serve answers the connection with fs until the kernel ends it or Stop is
// called. It first replays what an earlier worker left in inflight, and returns
// once INIT is answered. It owns both files, also when it fails. A handler's
// panic ends the process.
func Serve(device, inflight *os.File, fs fuse.RawFileSystem, o Options) (*Server, error) {
	s := &Server{
		log:         o.Log,
		turn:        make(chan struct{}),
		initialized: make(chan struct{}),
		replayed:    make(chan struct{}),
		done:        make(chan struct{}),
	}
	if s.log == nil {
		s.log = slog.Default()
	}
	var err error
	if s.device, s.conn, err = pollable(device); err != nil {
		_ = inflight.Close()
		return nil, fmt.Errorf("take the FUSE device: %w", err)
	}
	if s.table, err = mapInflight(inflight); err != nil {
		_ = inflight.Close()
		_ = s.device.Close()
		return nil, err
	}
	s.protocol = fuse.NewProtocolServer(directReads{fs, s}, &fuse.MountOptions{
		Name:                     subtype,
		MaxWrite:                 MaxWrite,
		MaxBackground:            maxBackground,
		ExplicitDataCacheControl: true,
		EnableSymlinkCaching:     true,
		ExtraCapabilities:        o.Capabilities,
		DisabledCapabilities:     fuse.CAP_PASSTHROUGH,
		Logger:                   slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
		PanicHandler:             func(v any) fuse.Status { panic(v) },
	})
	s.table.paused.Store(false)
	s.replay()
	s.readers.Go(s.loop)
	select {
	case <-s.initialized:
	case <-s.done:
	}
	return s, nil
}

// pollable replaces device with a descriptor that the runtime's poller watches.
func pollable(device *os.File) (*os.File, syscall.RawConn, error) {
	fd, err := unix.FcntlInt(device.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	_ = device.Close()
	if err != nil {
		return nil, nil, err
	}
	err = unix.SetNonblock(fd, true)
	f := os.NewFile(uintptr(fd), devicePath)
	conn, connErr := f.SyscallConn()
	if err = errors.Join(err, connErr); err != nil {
		_ = f.Close()
		return nil, nil, err
	}
	return f, conn, nil
}

// Done is closed once the connection has ended or Stop has been called. The
// cancel channels of running handlers are closed then.
func (s *Server) Done() <-chan struct{} { return s.done }

// Stop stops handling requests, waits for the handlers, and closes the files.
func (s *Server) Stop() {
	s.stopOnce.Do(func() {
		// Requests are still read, and refused, until the notifications are out:
		// one may be waiting for a lock that the caller of such a request holds.
		s.end()
		s.busy.Lock()
		_ = s.device.Close()
		s.busy.Unlock()
		s.readers.Wait()
		s.table.unmap()
		_ = s.table.file.Close()
	})
}

// Operations counts the requests read so far, by name.
func (s *Server) Operations() map[string]uint64 {
	counts := map[string]uint64{}
	for op := range s.counts {
		if n := s.counts[op].Load(); n > 0 {
			counts[opName(uint32(op))] = n
		}
	}
	return counts
}

func (s *Server) end() {
	s.endOnce.Do(func() {
		close(s.done)
		s.interrupt(func(uint64) bool { return true })
	})
}

// enter admits a handler or a notification unless the server is done. If it
// returns true, the caller must call s.busy.RUnlock.
func (s *Server) enter() bool {
	if !s.busy.TryRLock() {
		return false
	}
	select {
	case <-s.done:
		s.busy.RUnlock()
		return false
	default:
		return true
	}
}

// loop starts with the turn to read.
func (s *Server) loop() {
	r := reader{server: s}
	try := r.try
	for {
		sl, err := r.next(try)
		if err != nil {
			s.log.Debug("the FUSE connection ended", "cause", err)
			s.end()
			return
		}
		s.receive(sl)
		if sl.header().Opcode == opInit {
			s.initialize(sl)
			continue
		}
		if !isQuick(sl) {
			s.passTurn()
			s.handle(sl)
		} else if s.handleInTurn(sl) {
			continue
		}
		if !s.awaitTurn() {
			return
		}
	}
}

// receive does what must happen before the next request is read.
func (s *Server) receive(sl *slot) {
	op := sl.header().Opcode
	if int(op) < len(s.counts) {
		s.counts[op].Add(1)
	}
	if op == opCreate || op == opTmpfile ||
		op == opOpen && view[fuse.OpenIn](sl.buffer()).Flags&unix.O_ACCMODE != unix.O_RDONLY {
		s.table.written.Store(true)
	}
	if s.table.begin(sl) && sl.faulted > smallRequest && op != opRead && op != opWrite {
		sl.shrink(max(smallRequest, requestOffset+len(sl.request())))
	}
}

// initialize answers INIT and saves it for later workers.
func (s *Server) initialize(sl *slot) {
	n := copy(s.table.init[:], sl.request())
	s.table.initLen.Store(uint32(n))
	s.handle(sl)
	s.markInitialized()
}

func (s *Server) markInitialized() {
	if s.minor.Swap(max(view[fuse.InitIn](s.table.init[:]).Minor, 1)) == 0 {
		close(s.initialized)
	}
}

// handle answers a received request and frees its slot.
func (s *Server) handle(sl *slot) {
	in := sl.header()
	switch {
	case in.Opcode == opInterrupt:
		target := view[fuse.InterruptIn](sl.buffer()).Unique
		s.table.release(sl)
		s.interrupt(func(unique uint64) bool { return unique&^Replayed == target })
		return
	case s.enter():
		s.run(sl)
		s.busy.RUnlock()
	case expectsReply(in.Opcode):
		_ = s.write(bareReply(in.Unique, fuse.Status(unix.ENOTCONN)))
	}
	s.table.release(sl)
}

func (s *Server) run(sl *slot) {
	returned := false
	defer func() {
		if !returned {
			sl.strikes.Add(panicStrikes)
		}
	}()
	in, out := sl.header(), sl.replySpace()
	n, status := s.protocol.HandleRequest([][]byte{sl.request()}, [][]byte{out})
	returned = true
	if !expectsReply(in.Opcode) {
		return
	}
	if !status.Ok() {
		n = copy(out, bareReply(in.Unique, status))
	}
	view[fuse.OutHeader](out).Unique &^= Replayed
	sl.replyLen.Store(uint32(n))
	s.reply(in.Opcode, out[:n])
}

// reply is write for a handler's reply, whose refusal it logs.
func (s *Server) reply(op uint32, parts ...[]byte) {
	if err := s.write(parts...); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENODEV) {
		s.log.Warn("the kernel refused a reply", "operation", opName(op), "error", err)
	}
}

// write sends a reply. ENOENT means that nobody waits for it.
func (s *Server) write(reply ...[]byte) (err error) {
	if closed := s.conn.Control(func(fd uintptr) { _, err = unix.Writev(int(fd), reply) }); closed != nil {
		return closed
	}
	return err
}

// interrupt closes the cancel channel of each request in flight that match selects.
func (s *Server) interrupt(match func(unique uint64) bool) {
	t := s.table
	targets := map[*slot]uint64{}
	t.mu.Lock()
	for _, sl := range t.all {
		if sl.unique != 0 && !sl.interrupted && match(sl.unique) {
			sl.interrupted = true
			targets[sl] = sl.unique
		}
	}
	t.mu.Unlock()

	for sl, unique := range targets {
		in := fuse.InterruptIn{InHeader: fuse.InHeader{Opcode: opInterrupt}, Unique: unique}
		for {
			// go-fuse replies only if it does not know the request: not yet, or no longer.
			n, _ := s.protocol.HandleRequest([][]byte{bytesOf(&in)}, [][]byte{make([]byte, outHeaderSize)})
			t.mu.Lock()
			finished := sl.unique != unique
			t.mu.Unlock()
			if n == 0 || finished {
				break
			}
			time.Sleep(retryDelay)
		}
	}
}
