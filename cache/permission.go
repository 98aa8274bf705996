package cache

import (
	"context"
	"errors"
	"fmt"
	"io"

	"blobfused/azure"
	"blobfused/cache/internal/blocks"
)

// Cached bytes reach a mount only if its credential may read that blob. A
// download or a HEAD proves that, and the store keeps the proof.

// credential is a mount's credential at one moment. A renewal replaces it.
type credential struct {
	identity string
	alike    bool // it may read every blob or none, so one proof serves for all
}

func (v *View) credential() credential {
	for {
		c := credential{v.client.Identity(), v.client.ReadsAlike()}
		if v.client.Identity() == c.identity {
			return c
		}
	}
}

// fileProof is what the store should record with a block that c has downloaded.
func (c credential) fileProof() string {
	if c.alike {
		return ""
	}
	return c.identity
}

// allow notes that the service has let c read the blob. It returns false if the
// credential was renewed meanwhile, as the answer may then have been to the new one.
func (r *Reader) allow(c credential) bool {
	v := r.view
	if v.client.Identity() != c.identity {
		return false
	}
	r.allowed.Store(&c.identity)
	r.downloadFailed.Store(false)
	if known := v.readsAll.Load(); c.alike && (known == nil || *known != c.identity) {
		v.readsAll.Store(&c.identity)
		v.c.store.AllowAll(c.identity, true)
	}
	return true
}

// refused withdraws the proof for the whole container if err is a denial, since the
// stored access policy of a SAS can change.
func (v *View) refused(c credential, err error) {
	if c.alike && errors.Is(err, azure.ErrDenied) {
		v.readsAll.Store(nil)
		v.c.store.AllowAll(c.identity, false)
	}
}

// mayRead says whether there is proof that the mount may read the blob. from is
// the filler of one of its blocks, or nil.
func (r *Reader) mayRead(from *filler) bool {
	v, identity := r.view, r.view.client.Identity()
	is := func(known *string) bool { return known != nil && *known == identity }
	switch {
	case is(r.allowed.Load()), is(v.readsAll.Load()):
		return true
	case from != nil && is(from.allowed.Load()), v.c.store.Allows(r.file, identity):
		r.allowed.Store(&identity)
		return true
	case v.c.store.AllowsAll(identity):
		v.readsAll.Store(&identity)
		return true
	}
	return false
}

// authorize asks the service whether the mount may read the blob, unless there
// is proof of it. held is the blocks that the mount is about to be given.
func (r *Reader) authorize(ctx context.Context, held []*blocks.Block) error {
	var from *filler
	if len(held) > 0 {
		from = held[0].Source.(*filler)
	}
	if r.mayRead(from) {
		return nil
	}
	if err := r.proving.enter(ctx); err != nil {
		return err
	}
	defer r.proving.leave()
	if r.mayRead(from) {
		return nil
	}
	c := r.view.credential()
	r.view.quietFiles.Store(0)
	if r.byID { // a HEAD would ask about the blob that has replaced it
		err := r.view.client.ReadVersion(ctx, r.blob, 0, 1, io.Discard)
		r.noteAnswer(c, err)
		return err
	}
	same, err := r.stat(ctx)
	if err == nil && !same && !c.alike {
		return fmt.Errorf("%q was replaced: %w", r.blob.Name, azure.ErrChanged)
	}
	return err
}

// stat says whether the blob is still our version, and notes what the answer
// proves. Where rights differ by blob, the right to read a replacement proves
// nothing about our version, which may have had another ACL.
func (r *Reader) stat(ctx context.Context) (same bool, err error) {
	c := r.view.credential()
	now, err := r.view.client.Stat(ctx, r.blob.Name)
	if errors.Is(err, azure.ErrNotFound) {
		return false, fmt.Errorf("%q was deleted: %w", r.blob.Name, azure.ErrChanged)
	}
	same = err == nil && now.ETag == r.blob.ETag
	if err != nil || same || c.alike {
		r.noteAnswer(c, err)
	}
	return same, err
}

// noteAnswer records the result of a request that c needs the right to read the blob for.
func (r *Reader) noteAnswer(c credential, err error) {
	if err != nil {
		r.view.refused(c, err)
	} else if r.allow(c) && !c.alike {
		r.view.c.store.Allow(r.file, c.identity)
	}
}

// Admit records that the mount may read b. It is for a file that an earlier worker
// had already served to this mount.
func (v *View) Admit(b *azure.Blob) {
	if identity := v.client.Identity(); !v.c.store.AllowsAll(identity) {
		v.c.store.Allow(fileOf(b), identity)
	}
}
