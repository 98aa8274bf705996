// Package fate decides what became of a conditional write whose reply never
// came. It sends no request: the caller describes the blob that is there now.
//
// Only proof counts. Where there is none the answer is Unknown, on which the
// caller fails the call and keeps the bytes.
package fate

import (
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"time"
)

// ClockMargin is how far apart two times must be to prove their order.
// Last-Modified has whole seconds, and our idea of the service's clock is no better.
const ClockMargin = 2 * time.Second

// Attempt describes one conditional write. Journals store it, so its JSON is a format.
type Attempt struct {
	Name  string    `json:"name"`
	ETag  string    `json:"etag,omitempty"` // the version that it replaces; empty if there must be none
	Token string    `json:"token"`          // stored in the blob's metadata, and never used for other content
	Sent  time.Time `json:"sent"`           // on the service's clock, before the first try

	// What the blob holds if the write lands.
	Size     int64  `json:"size"`
	MD5      string `json:"md5,omitempty"`       // its Content-MD5
	Blocks   string `json:"blocks,omitempty"`    // the Digest of its block list
	NewBlock string `json:"new_block,omitempty"` // a random block ID that no other write has
}

// Journal remembers attempts for a writer that may die or give up before the reply.
type Journal interface {
	// Sending is called before an attempt's first try.
	Sending(Attempt)
	// Refused says that no try of the last attempt can have landed.
	Refused()
}

// Version is what the rule needs to know of the blob that is there now.
type Version struct {
	ETag, Token, MD5 string
	Size             int64
	Modified         time.Time
	History          History
	// BlockIDs fetches the committed block list. It is called only if the rest proves nothing.
	BlockIDs func() ([]string, error)
}

// Fate is what became of an attempt.
type Fate int

// The fates.
const (
	Unknown    Fate = iota // someone else has changed the blob, before or after it
	Pending                // its condition still holds, so send it again
	Missed                 // it did not land, and now it cannot
	Current                // it landed, and the blob is still what it wrote
	Superseded             // it landed, and someone has changed the blob since
)

// Landed reports whether the attempt was stored.
func (f Fate) Landed() bool { return f == Current || f == Superseded }

// Judge returns an attempt's fate. now is nil if there is no blob.
func Judge(a Attempt, now *Version) (Fate, error) {
	switch {
	case now == nil && a.ETag == "", now != nil && now.ETag == a.ETag:
		return Pending, nil
	case now == nil:
		return Unknown, nil
	case a.Token != "" && now.Token == a.Token:
		return stillCurrent(a, now)
	case now.History.HasToken(a.Token):
		return Superseded, nil
	case now.History.replaced(a.Name, a.ETag):
		return Missed, nil // only one write can replace a version, and that was another
	case SurelyBefore(now.Modified, a.Sent):
		return Missed, nil
	case a.NewBlock == "":
		return Unknown, nil
	}
	ids, err := now.BlockIDs()
	if err != nil || !slices.Contains(ids, a.NewBlock) {
		return Unknown, err
	}
	if now.Size == a.Size && Digest(ids) == a.Blocks { // only the metadata was replaced
		return Current, nil
	}
	return Superseded, nil
}

// stillCurrent judges a blob that has the attempt's token. Other tools keep
// metadata when they edit, so the token proves only that the attempt landed.
func stillCurrent(a Attempt, now *Version) (Fate, error) {
	same := now.Size == a.Size
	switch {
	case same && a.Blocks != "":
		ids, err := now.BlockIDs()
		if err != nil {
			return Unknown, err
		}
		same = Digest(ids) == a.Blocks
	case same && a.MD5 != "":
		same = now.MD5 == a.MD5
	}
	if same {
		return Current, nil
	}
	return Superseded, nil
}

// SurelyBefore reports whether a blob's Last-Modified proves that it was written
// before a time on the service's clock.
func SurelyBefore(modified, t time.Time) bool { return modified.Add(ClockMargin).Before(t) }

// Digest stands for a block list.
func Digest(ids []string) string {
	hash := sha256.New()
	for _, id := range ids {
		hash.Write([]byte(id + "\n"))
	}
	return base64.RawURLEncoding.EncodeToString(hash.Sum(nil)[:18])
}
