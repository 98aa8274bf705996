package azure

import "time"

// Blob is one version of a blob. It is never changed once made, so it may be
// shared freely. Journals store it, so its JSON is a format.
type Blob struct {
	Name     string    `json:"name"`
	ETag     string    `json:"etag"` // without quotes
	Size     int64     `json:"size"`
	Modified time.Time `json:"modified"`
	Type     string    `json:"type,omitempty"` // empty for a block blob; else the service's name for it
	Archived bool      `json:"archived,omitempty"`
	Locked   bool      `json:"locked,omitempty"` // leased, or under a hold or an immutability policy
	Props
}

// Props is what a commit replaces beside the bytes.
type Props struct {
	Headers Headers  `json:"headers,omitzero"`
	Meta    Metadata `json:"meta,omitempty"`
}

// Headers are a blob's content headers.
type Headers struct {
	Type         string `json:"type,omitempty"`
	Encoding     string `json:"encoding,omitempty"`
	Language     string `json:"language,omitempty"`
	Disposition  string `json:"disposition,omitempty"`
	CacheControl string `json:"cache_control,omitempty"`
}

// Metadata is a blob's metadata. Keys match without case. Its methods return a
// changed copy and leave the receiver alone.
type Metadata []Pair

// Pair is one metadata entry, as it goes on the wire.
type Pair struct {
	Key   string `json:"k"`
	Value string `json:"v"`
}
