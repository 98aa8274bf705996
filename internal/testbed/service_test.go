package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
)

// pages lists one level, with each page's names sorted and joined.
func pages(t *testing.T, s *Store, prefix string) (pages []string) {
	t.Helper()
	for pager := s.Client.NewListBlobsHierarchyPager("/", &container.ListBlobsHierarchyOptions{Prefix: &prefix}); pager.More(); {
		page, err := pager.NextPage(t.Context())
		check(t, err)
		var names []string
		for _, b := range page.Segment.BlobItems {
			names = append(names, *b.Name)
		}
		for _, p := range page.Segment.BlobPrefixes {
			names = append(names, *p.Name)
		}
		slices.Sort(names)
		pages = append(pages, strings.Join(names, " "))
	}
	return pages
}

func TestRepageCutsAndOrders(t *testing.T) {
	for hierarchical, want := range map[bool][]string{
		false: {"", "A", "", "A-B", "", "A/", "", "😀", "", "＼"},
		true:  {"", "A", "", "A/", "", "A-B", "", "😀", "", "＼"},
	} {
		p, direct, through := proxied(t, shared)
		check(t, direct.PutAll(t.Context(), map[string]string{"A": "", "A-B": "", "A/x": "", "A/y": "", "＼": "", "😀": ""}))
		p.Repage(Paging{Sizes: []int{0, 1}, Hierarchical: hierarchical})
		if got := pages(t, through, ""); !slices.Equal(got, want) {
			t.Errorf("hierarchical %v: got %q, want %q", hierarchical, got, want)
		}
	}
}

func TestSyntheticBlobsListAndRead(t *testing.T) {
	p, _, through := proxied(t, shared)
	p.Synthesize(Synthetic{Prefix: "s/", Count: 6000, Name: func(i int) string { return fmt.Sprintf("%d/%04d", i/2000, i) }})
	if got := pages(t, through, "s/"); !slices.Equal(got, []string{"s/0/ s/1/ s/2/"}) {
		t.Errorf("got %q", got)
	}
	p.Reset()
	all, err := through.List(t.Context(), "s/")
	check(t, err)
	if len(all) != 6000 || p.Counts().Total() != 2 {
		t.Errorf("%d blobs in %d pages", len(all), p.Counts().Total())
	}
	if data, err := through.Get(t.Context(), "s/1/2000"); err != nil || string(data) != "s/1/2000" {
		t.Errorf("got %q, %v", data, err)
	}
	_, err = through.Get(t.Context(), "s/1/1999")
	wantCode(t, err, bloberror.BlobNotFound)
}

func TestServiceRefusesWhatAzuriteAllows(t *testing.T) {
	p, direct, through := proxied(t, shared)
	service, ctx := p.ActLikeAzure(), t.Context()
	wantCode(t, through.Put(ctx, "a\x01", nil, nil), bloberror.InvalidURI)
	wantCode(t, through.Put(ctx, strings.Repeat("a", 1025), nil, nil), bloberror.OutOfRangeInput)
	wantCode(t, through.Put(ctx, strings.Repeat("a/", 254)+"a", nil, nil), bloberror.OutOfRangeInput)
	wantCode(t, through.Put(ctx, "a", nil, map[string]string{"k": strings.Repeat("v", 8192)}), bloberror.MetadataTooLarge)
	wantCode(t, through.Put(ctx, "a", nil, map[string]string{"a.b": "v"}), bloberror.InvalidMetadata)

	check(t, through.Put(ctx, `a\b.`, nil, nil))
	_, err := direct.Get(ctx, "a/b")
	check(t, err)
	service.MakeImmutable("a/b")
	wantCode(t, through.Delete(ctx, "a/b"), bloberror.BlobImmutableDueToPolicy)

	check(t, direct.PutBlocks(ctx, "blocks", []byte("abc"), 8, 1))
	_, err = through.Stage(ctx, "blocks", []byte("d"), 16)
	wantCode(t, err, bloberror.InvalidBlobOrBlock)
	id, err := through.Stage(ctx, "blocks", []byte("d"), 8)
	check(t, err)
	service.LoseStagedBlocks()
	_, err = through.Client.NewBlockBlobClient("blocks").CommitBlockList(ctx, []string{id}, nil)
	wantCode(t, err, bloberror.InvalidBlockList)
}

func TestAsynchronousCopyEmptiesFirst(t *testing.T) {
	for outcome, want := range map[CopyOutcome]string{CopySucceeds: "text", CopyFails: ""} {
		p, direct, through := proxied(t, shared)
		ctx := t.Context()
		p.CopyAsynchronously(2, outcome)
		check(t, direct.PutAll(ctx, map[string]string{"from": "text", "to": "old"}))
		token, err := direct.SAS("r", time.Now().Add(time.Hour))
		check(t, err)
		to := through.Client.NewBlobClient("to")
		_, err = to.StartCopyFromURL(ctx, through.Client.NewBlobClient("from").URL()+"?"+token, nil)
		check(t, err)
		for _, step := range []struct{ status, data string }{{"pending", ""}, {string(outcome), want}} {
			props, err := to.GetProperties(ctx, nil)
			check(t, err)
			if data, err := direct.Get(ctx, "to"); err != nil || string(data) != step.data || string(*props.CopyStatus) != step.status {
				t.Errorf("got %q, %s, %v; want %v", data, *props.CopyStatus, err, step)
			}
		}
		if c := p.Counts(); c.Total() != 3 {
			t.Errorf("the service's own traffic was counted: %+v", c)
		}
	}
}

func TestWireFaults(t *testing.T) {
	p, direct, through := proxied(t, shared)
	ctx := t.Context()
	p.Inject(Rule{Times: 1, Do: DropReply})
	if through.Put(ctx, "a", make([]byte, 1000), nil) == nil {
		t.Error("the dropped reply arrived")
	}
	p.Inject(Rule{Times: 1, Do: CutBody(10)})
	if data, err := through.Get(ctx, "a"); len(data) != 10 || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a cut body gave %d bytes, %v", len(data), err)
	}

	p.BlackHole()
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	if err := through.Delete(brief, "a"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a black hole gave %v", err)
	}
	p.Heal()

	gate, done := NewGate(), make(chan error)
	p.Inject(Rule{Do: gate.Hold})
	go func() { done <- through.Delete(ctx, "a") }()
	<-gate.Arrived()
	_, err := direct.Get(ctx, "a")
	check(t, err)
	gate.Open()
	check(t, <-done)
}

func TestLinkIsNoFasterThanSet(t *testing.T) {
	p, direct, through := proxied(t, shared)
	check(t, direct.Put(t.Context(), "a", make([]byte, 1<<20), nil))
	p.SetLink(Link{Latency: 100 * time.Millisecond, Bandwidth: 10 << 20})
	start := time.Now()
	_, err := through.Get(t.Context(), "a")
	check(t, err)
	if took := time.Since(start); took < 195*time.Millisecond {
		t.Errorf("took %v", took)
	}
}
