package guess

import "math/bits"

const (
	// piecesPerSecond keeps a piece's transfer to several round trips. A longer one
	// would gain little on its connection.
	piecesPerSecond = 6
	// saturatedPieces is about how many requests share a window on a saturated link.
	// With fewer, the rate of one connection would become the limit.
	saturatedPieces = 24
	maxPiece        = 8 * mib

	// tripsPerSecond takes a round trip to be 20 ms.
	tripsPerSecond = 50
	// skimConnections is how many connections a skim counts on, each at Link.Rate.
	skimConnections = 8
)

// Link is what the downloads so far have shown of the path to storage.
type Link struct {
	Rate      int64 // what one connection brings in a second, or 0 if that is not known
	Saturated bool  // more requests at once would only slow each other down
	Cap       int64 // what the mount may download in a second, or 0 for no limit
}

// perTrip lowers what a fast link brings in a round trip to what the cap allows.
func (l Link) perTrip(bytes int64) int64 {
	if l.Cap > 0 {
		return min(bytes, l.Cap/tripsPerSecond)
	}
	return bytes
}

// skimMiss is what a miss costs a skim on this link. The reader waits for the gaps,
// so on slow connections they must be short.
func (l Link) skimMiss() int64 {
	if l.Rate > 0 {
		return l.perTrip(min(skimMiss, l.Rate*skimConnections/tripsPerSecond))
	}
	return l.perTrip(skimMiss)
}

// Piece is the size of the requests that fill a window. Small ones keep more
// connections busy. Large ones cost less in requests and processor time, so they
// are better where the link, the processor or the service is the limit.
func (l Link) Piece(window int64) int64 {
	if window < 2*mib {
		return bulkRead
	}
	piece := int64(mib) << (bits.Len64(uint64(window/(16*mib))) / 2) // their number and their size both grow with the window
	if l.Rate > 0 {
		if l.Saturated {
			piece = (window/saturatedPieces + mib - 1) / mib * mib
		}
		piece = min(piece, l.Rate/piecesPerSecond)
	}
	return min(max(piece/mib*mib, mib), maxPiece)
}
