package azure

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"io"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"

	"blobfused/azure/internal/format"
	"blobfused/azure/internal/wire"
)

// Put stores a whole blob in one request, with its MD5. body's own error is
// returned as it is, and body is not touched after the call returns.
func (c *Client) Put(ctx context.Context, name string, body io.ReaderAt, size int64, p Props, cond Condition) (*Blob, error) {
	w, err := c.newWrite(name, size, p, cond)
	if err != nil {
		return nil, err
	}
	return w.upload(ctx, func() (b *Blob, err error) {
		err = whileDamaged(func() (err error) {
			b, err = w.put(ctx, body)
			return err
		})
		return b, err
	})
}

func (w *write) put(ctx context.Context, body io.ReaderAt) (*Blob, error) {
	sum, err := md5Of(body, w.want.Size)
	if err != nil {
		return nil, err
	}
	w.want.MD5 = base64.StdEncoding.EncodeToString(sum)
	if w.onlyStaged {
		return w.assemble(ctx, func(ctx context.Context, id string, off, n int64) error {
			return w.client.Stage(ctx, w.want.Name, id, io.NewSectionReader(body, off, n), n)
		})
	}
	return w.send(ctx, &wire.Request{Kind: "put", Body: body, Call: func(ctx context.Context, t *wire.Try) error {
		return errOf(t.Blob().Upload(ctx, streaming.NopCloser(io.NewSectionReader(body, 0, w.want.Size)), &blockblob.UploadOptions{
			TransactionalValidation: blob.TransferValidationTypeMD5(sum),
			HTTPHeaders:             w.want.httpHeaders(), Metadata: sdkMetadata(w.want.Meta), Tier: w.tier(), Tags: w.tags,
			CPKInfo: t.CustomerKey(), CPKScopeInfo: t.Scope(w.want.Scope), AccessConditions: ifMatch(w.etag),
		}))
	}})
}

// SetMetadata is ChangeMetadata with no ID, and so takes any other such change of b for its own.
func (c *Client) SetMetadata(ctx context.Context, b *Blob, m Metadata) (*Blob, error) {
	return c.setMetadata(ctx, b, m, b.successor())
}

// ChangeMetadata replaces the metadata of exactly that version. The result Follows b.
// id tells this change from another writer's, and must be the same if it is made again.
// On a hierarchical account a new mode also becomes the path's real one.
func (c *Client) ChangeMetadata(ctx context.Context, b *Blob, m Metadata, id string) (*Blob, error) {
	sum := sha256.Sum256([]byte(id))
	return c.setMetadata(ctx, b, m, b.successor()+hex.EncodeToString(sum[:4]))
}

func (c *Client) setMetadata(ctx context.Context, b *Blob, m Metadata, token string) (*Blob, error) {
	p := b.Props
	p.Meta = m
	w, err := c.newWrite(b.Name, b.Size, p, Condition{ETag: b.ETag, Token: token, Replaces: b})
	if err != nil {
		return nil, err
	}
	want := *b
	want.Props = w.want.Props
	w.want = want
	realDirectory := b.Meta.isFolder() && c.isDataLakePath(ctx, b)
	changed, err := w.run(ctx, func() (*Blob, error) {
		return w.send(ctx, &wire.Request{Kind: "set_metadata", Call: func(ctx context.Context, t *wire.Try) error {
			meta := w.want.Meta
			if realDirectory { // the service sets this key itself, and refuses it from us
				meta = meta.without(format.KeyFolder)
			}
			return errOf(t.Blob().SetMetadata(ctx, sdkMetadata(meta), &blob.SetMetadataOptions{
				CPKInfo: t.CustomerKey(), CPKScopeInfo: t.Scope(b.Scope), AccessConditions: ifMatch(w.etag),
			}))
		}})
	})
	if err != nil {
		return nil, err
	}
	return c.applyMode(b, changed), nil
}

// sendable returns p as the service will store it, with the token.
func (p Props) sendable(token string) (Props, error) {
	if p.Headers.Type == "" {
		p.Headers.Type = format.DefaultContentType
	}
	meta, err := p.Meta.stored().Storable(token)
	p.Meta = released(meta)
	h := &p.Headers
	for _, value := range []*string{&h.Type, &h.Encoding, &h.Language, &h.Disposition, &h.CacheControl} {
		err = cmp.Or(err, format.TrimValue(value))
	}
	return p, err
}
