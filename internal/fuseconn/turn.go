package fuseconn

// This file passes the turn to read the device from one goroutine to the next.

import "time"

const (
	// spareReaders is how many goroutines wait for the turn to read.
	spareReaders = 8
	// maxQuickWrite is the size up to which a WRITE takes less time than waking another thread.
	maxQuickWrite = 32 << 10
	// watchEvery bounds, to twice itself, how long a quick request that blocks holds up the others.
	watchEvery = time.Millisecond
)

// isQuick says whether a request is expected to be over in microseconds.
func isQuick(sl *slot) bool {
	return sl.header().Opcode == opWrite && len(sl.request()) <= maxQuickWrite
}

// passTurn has another goroutine read the next request.
func (s *Server) passTurn() {
	select {
	case s.turn <- struct{}{}:
	default:
		s.readers.Go(s.loop)
	}
}

// awaitTurn returns false if the goroutine is no longer needed.
func (s *Server) awaitTurn() bool {
	defer s.spares.Add(-1)
	if s.spares.Add(1) > spareReaders {
		return false
	}
	select {
	case <-s.turn:
		return true
	case <-s.done:
		return false
	}
}

// handleInTurn handles a request while nobody reads the next. It returns false if
// that took so long that the turn was passed on.
func (s *Server) handleInTurn(sl *slot) (kept bool) {
	held := s.held.Add(1)
	if !s.watched.Swap(true) {
		s.readers.Go(s.watchTurn)
	}
	s.handle(sl)
	return s.held.CompareAndSwap(held, held+1)
}

// watchTurn takes the turn from a handler that blocks. It runs while quick requests
// keep coming, since a timer for each would wake a thread, as passing the turn does.
func (s *Server) watchTurn() {
	for {
		before := s.held.Load()
		time.Sleep(watchEvery)
		if before%2 == 1 {
			if s.held.CompareAndSwap(before, before+1) {
				s.passTurn()
			}
		} else if s.held.Load() == before {
			s.watched.Store(false)
			// A handler that began just now may have seen the watch as running.
			if s.held.Load() == before || s.watched.Swap(true) {
				return
			}
		}
	}
}
