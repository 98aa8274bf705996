package azure

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"
)

// Containers returns the names of all the account's containers. The client must
// have been made with no container.
func (c *Client) Containers(ctx context.Context) ([]string, error) {
	var names []string
	query := url.Values{"comp": {"list"}}
	for {
		var page []string
		var next string
		err := c.probe(ctx, &request{kind: "list", method: http.MethodGet, query: query, receive: func(r *reply) error {
			return readDocument(r, func(doc []byte) (err error) {
				page, next, err = parseContainers(doc)
				return err
			})
		}})
		if err != nil {
			return nil, err
		}
		if names = append(names, page...); next == "" {
			return names, nil
		}
		query.Set("marker", next)
	}
}

func parseContainers(doc []byte) (names []string, next string, err error) {
	s := &scanner{rest: doc}
	s.root("EnumerationResults")
	for section := range s.children() {
		switch string(section) {
		case "NextMarker":
			next = s.text()
		case "Containers":
			for range s.children() {
				names = append(names, parseEntry(s).Name)
			}
		}
	}
	return names, next, s.err
}

// ClockSkew returns how far this machine's clock is ahead of the service's, to
// about a second. Any reply will do, so it fails only if there is none.
func (c *Client) ClockSkew(ctx context.Context) (time.Duration, error) {
	err := c.probe(ctx, accountRequest())
	if !c.clock.known() {
		if err == nil {
			err = errors.New("the service's reply has no date")
		}
		return 0, err
	}
	now := time.Now()
	return now.Sub(c.clock.at(now)).Truncate(time.Second), nil
}

func accountRequest() *request {
	return &request{kind: "account_info", method: http.MethodGet, query: url.Values{"restype": {"account"}, "comp": {"properties"}}}
}
