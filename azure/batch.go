package azure

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"
)

const (
	maxBatch      = 256
	deleteStreams = 32
)

// DeleteAll deletes exactly these versions, in no order. It returns nil if all
// are gone, and else one entry for each blob.
func (c *Client) DeleteAll(ctx context.Context, blobs []*Blob) []error {
	errs := make([]error, len(blobs))
	for start := 0; start < len(blobs); start += maxBatch {
		end := min(start+maxBatch, len(blobs))
		if outage := c.deleteSome(ctx, blobs[start:end], errs[start:end]); outage != nil {
			for i := start; i < len(blobs); i++ {
				errs[i] = outage
			}
			break
		}
	}
	if !slices.ContainsFunc(errs, func(err error) bool { return err != nil }) {
		return nil
	}
	return errs
}

// deleteSome fills errs, or returns a failure that all further blobs would meet.
// Whatever the batch does not delete is tried alone, which finds the reason.
func (c *Client) deleteSome(ctx context.Context, blobs []*Blob, errs []error) error {
	var d doubt
	gone := make([]bool, len(blobs))
	if len(blobs) > 1 && !c.batchRefused.Load() && !c.knownHierarchical() {
		err := c.deleteBatch(ctx, blobs, gone, &d)
		if err != nil && (ctx.Err() != nil || errors.Is(err, ErrUnavailable) || errors.Is(err, ErrFenced)) {
			return err
		}
		c.batchRefused.Store(err != nil)
	}
	group, deleting := errgroup.WithContext(ctx)
	group.SetLimit(deleteStreams)
	for i, b := range blobs {
		if gone[i] {
			continue
		}
		group.Go(func() error {
			if errs[i] = context.Cause(deleting); errs[i] == nil {
				errs[i] = c.delete(ctx, b.Name, Condition{ETag: b.ETag}, d)
			}
			if errors.Is(errs[i], ErrUnavailable) {
				return errs[i] // spares the rest a wait of their own
			}
			return nil
		})
	}
	_ = group.Wait()
	return nil
}

func (c *Client) deleteBatch(ctx context.Context, blobs []*Blob, gone []bool, d *doubt) error {
	boundary := "batch_" + rand.Text()
	auth := c.auth.Load()
	var body bytes.Buffer
	for i, b := range blobs {
		req := &http.Request{Method: http.MethodDelete, URL: c.url(b.Name), Header: http.Header{"If-Match": quotedETag(b.ETag)}}
		if err := auth.authorize(ctx, req); err != nil {
			return err
		}
		fmt.Fprintf(&body, "--%s\r\nContent-Type: application/http\r\nContent-Transfer-Encoding: binary\r\nContent-ID: %d\r\n\r\n", boundary, i)
		fmt.Fprintf(&body, "DELETE %s HTTP/1.1\r\n", req.URL.RequestURI())
		_ = req.Header.Write(&body)
		body.WriteString("Content-Length: 0\r\n\r\n")
	}
	fmt.Fprintf(&body, "--%s--\r\n", boundary)
	_, err := c.do(ctx, &request{
		kind: "batch", method: http.MethodPost, fenced: true, doubt: d,
		query:  url.Values{"restype": {"container"}, "comp": {"batch"}},
		header: http.Header{"Content-Type": {"multipart/mixed; boundary=" + boundary}},
		body:   bytes.NewReader(body.Bytes()), size: int64(body.Len()),
		receive: func(r *reply) error { return readBatch(r, gone, d) },
	})
	return err
}

// readBatch marks the blobs that the reply shows to be gone.
func readBatch(r *reply, gone []bool, d *doubt) error {
	_, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	return readDocument(r, func(doc []byte) error {
		parts := multipart.NewReader(bytes.NewReader(doc), params["boundary"])
		for answered := 0; answered < len(gone); answered++ {
			i, resp, err := nextAnswer(parts)
			if err != nil || i >= len(gone) {
				if answered > 0 && !d.raised() {
					d.since = r.try.began
				}
				return &failure{kind: errRefused}
			}
			_ = resp.Body.Close()
			gone[i] = resp.StatusCode == http.StatusAccepted || resp.Header.Get("X-Ms-Error-Code") == "BlobNotFound"
			if transientStatus(resp.StatusCode) && !d.raised() {
				d.since = r.try.began
			}
		}
		return nil
	})
}

func nextAnswer(parts *multipart.Reader) (int, *http.Response, error) {
	part, err := parts.NextRawPart()
	if err != nil {
		return 0, nil, err
	}
	i, err := strconv.ParseUint(part.Header.Get("Content-Id"), 10, 16)
	if err != nil {
		return 0, nil, err
	}
	// The boundary takes the blank line that ends a head with no body.
	resp, err := http.ReadResponse(bufio.NewReader(io.MultiReader(part, bytes.NewReader([]byte("\r\n\r\n")))), nil)
	return int(i), resp, err
}
