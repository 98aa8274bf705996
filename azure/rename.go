package azure

import (
	"context"
	"errors"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azdatalake/file"

	"blobfused/azure/internal/wire"
	"blobfused/internal/fate"
)

// Rename moves a file or a directory of a hierarchical account in one step. If
// dst exists it gives ErrChanged, unless replace is set; a directory replaces
// only an empty one.
func (c *Client) Rename(ctx context.Context, src, dst string, replace bool) (err error) {
	if replace { // the service would break the destination's lease
		if target, err := c.stat(ctx, dst); err == nil && target.Held {
			return &wire.Failure{Kind: ErrImmutable, What: wire.Describe("rename", dst), Cause: "the blob is under a legal hold or a retention policy"}
		} else if err == nil && target.Locked {
			return &wire.Failure{Kind: ErrLeased, What: wire.Describe("rename", dst)}
		} else if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
	}
	for range maxRounds {
		// The request names the source's ETag, so that a retry cannot move a later writer's file.
		var source version
		if source, err = c.stat(ctx, src); err != nil {
			return err
		}
		var d wire.Doubt
		err = c.rename(ctx, source.Blob, dst, replace, &d)
		if err == nil || wire.StatusOf(err) == 0 || errors.Is(err, ErrUnavailable) {
			return err
		}
		if d.Raised() {
			switch f, now, err := c.RenameFate(ctx, source.Blob, dst); {
			case err != nil || f.Landed():
				return err
			case f == fate.Unknown:
				return &Conflict{Fate: f, Current: now, cause: &wire.Failure{Kind: ErrChanged, What: wire.Describe("rename to", dst)}}
			}
		}
		if !errors.Is(err, wire.ErrSource) {
			return err
		}
	}
	return wire.Recast(err, wire.ErrSource, ErrChanged)
}

func (c *Client) rename(ctx context.Context, src *Blob, dst string, replace bool, d *wire.Doubt) error {
	options := &file.RenameOptions{SourceAccessConditions: &file.SourceAccessConditions{
		SourceModifiedAccessConditions: &file.SourceModifiedAccessConditions{SourceIfMatch: quotedETag(src.ETag)},
	}}
	if key := c.wire.CustomerKey(); key != nil { // as in azdatalake's TestRenameFileWithCPK
		options.CPKInfo = &file.CPKInfo{EncryptionAlgorithm: new(file.EncryptionAlgorithmTypeAES256), EncryptionKey: key.EncryptionKey, EncryptionKeySHA256: key.EncryptionKeySHA256}
	}
	if !replace {
		options.AccessConditions = &file.AccessConditions{ModifiedAccessConditions: &file.ModifiedAccessConditions{IfNoneMatch: new(azcore.ETagAny)}}
	}
	r := &wire.Request{Kind: "rename", Name: dst, Fenced: true, Slow: true, Doubt: d, DataLake: func(ctx context.Context, path *file.Client) error {
		return errOf(path.Rename(ctx, "destination", options))
	}}
	r.Adjust = func(req *policy.Request, t *wire.Try) error {
		req.Raw().Header["x-ms-rename-source"] = []string{t.RenameSource(src.Name)}
		return nil
	}
	err := c.wire.Do(ctx, r)
	if err == nil && r.Header.Get("X-Ms-Continuation") != "" {
		return &wire.Failure{Kind: wire.ErrRefused, What: wire.Describe("rename", src.Name), Cause: "only a part was renamed, so the account has no hierarchical namespace; mount it without --use-adls"}
	}
	return err
}

// RenameFate finds out what became of a Rename whose reply never came, and returns
// what dst holds now, or nil.
func (c *Client) RenameFate(ctx context.Context, src *Blob, dst string) (fate.Fate, *Blob, error) {
	if err := c.checkSource(ctx, src); !errors.Is(err, wire.ErrSource) {
		return fate.Pending, nil, err
	}
	now, err := c.Stat(ctx, dst)
	switch {
	case errors.Is(err, ErrNotFound):
		return fate.Unknown, nil, nil // it may have landed, and been moved on
	case err != nil:
		return fate.Unknown, nil, err
	case now.Size == src.Size && now.Token() == src.Token():
		return fate.Current, now, nil
	case namesToken(now.Meta, src.Token()):
		return fate.Superseded, now, nil
	}
	return fate.Unknown, now, nil
}
