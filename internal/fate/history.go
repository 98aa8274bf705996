package fate

import (
	"crypto/sha256"
	"encoding/base64"
)

const (
	tagLength = 8
	// maxEntries is how many writes by others may pass before a lost reply is
	// looked into. They take 384 of the 8,192 bytes of a blob's metadata.
	maxEntries = 24
)

// History lists a blob's last writes, newest first, in its metadata. Each writer
// erases the token of the one before, so this is how a writer whose reply was
// lost still finds its own write, or finds that another took its place.
//
// An entry is two tags of 8 characters: a hash of the name and the ETag that the
// write replaced, and a hash of the write's token. An entry stays true whoever
// copies it, so tools that keep metadata do no harm.
type History string

// Next returns the history of the blob that a replaces. h and token are those of
// the version that it replaces.
func (h History) Next(token string, a Attempt) History {
	h = h[:len(h)-len(h)%(2*tagLength)]
	if token != "" && !h.HasToken(token) { // a new blob's first write records none
		h = tag("") + tag(token) + h
	}
	h = versionTag(a.Name, a.ETag) + tag(a.Token) + h
	return h[:min(len(h), 2*tagLength*maxEntries)]
}

// HasToken reports whether the write with that token is listed.
func (h History) HasToken(token string) bool { return token != "" && h.has(tagLength, tag(token)) }

func (h History) replaced(name, etag string) bool {
	return etag != "" && h.has(0, versionTag(name, etag))
}

// has looks for a tag at one offset of every entry.
func (h History) has(offset int, want History) bool {
	for ; offset+tagLength <= len(h); offset += 2 * tagLength {
		if h[offset:offset+tagLength] == want {
			return true
		}
	}
	return false
}

func versionTag(name, etag string) History { return tag(name + "\x00" + etag) }

func tag(text string) History {
	sum := sha256.Sum256([]byte(text))
	return History(base64.RawURLEncoding.EncodeToString(sum[:6]))
}
