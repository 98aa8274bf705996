package fate

import (
	"errors"
	"fmt"
	"testing"
	"time"
)

var sent = time.Date(2030, 1, 1, 12, 0, 0, 500e6, time.UTC)

func blocks(ids ...string) func() ([]string, error) {
	return func() ([]string, error) { return ids, nil }
}

func TestJudge(t *testing.T) {
	put := Attempt{Name: "f", ETag: "e0", Token: "ours", Sent: sent, Size: 4, MD5: "sum"}
	list := Attempt{Name: "f", ETag: "e0", Token: "ours", Sent: sent, Size: 4, Blocks: Digest([]string{"old", "new"}), NewBlock: "new"}
	create := Attempt{Name: "f", Token: "ours", Sent: sent, Size: 4, MD5: "sum"}
	theirs := func(etag string) Attempt { return Attempt{Name: "f", ETag: etag, Token: "theirs"} }
	second := sent.Truncate(time.Second)

	for name, c := range map[string]struct {
		attempt Attempt
		now     *Version
		want    Fate
	}{
		"the same ETag":               {put, &Version{ETag: "e0"}, Pending},
		"still no blob":               {create, nil, Pending},
		"deleted":                     {put, nil, Unknown},
		"our token and MD5":           {put, &Version{ETag: "e1", Token: "ours", Size: 4, MD5: "sum"}, Current},
		"our token, another MD5":      {put, &Version{ETag: "e2", Token: "ours", Size: 4, MD5: "other"}, Superseded},
		"our token, no MD5":           {put, &Version{ETag: "e2", Token: "ours", Size: 4}, Superseded},
		"our token, another size":     {put, &Version{ETag: "e2", Token: "ours", Size: 5, MD5: "sum"}, Superseded},
		"our token and blocks":        {list, &Version{ETag: "e1", Token: "ours", Size: 4, BlockIDs: blocks("old", "new")}, Current},
		"our token, other blocks":     {list, &Version{ETag: "e2", Token: "ours", Size: 4, BlockIDs: blocks("patch", "new")}, Superseded},
		"our blocks, other metadata":  {list, &Version{ETag: "e2", Modified: second, Size: 4, BlockIDs: blocks("old", "new")}, Current},
		"our block and one more":      {list, &Version{ETag: "e2", Modified: second, Size: 9, BlockIDs: blocks("old", "new", "more")}, Superseded},
		"none of our blocks":          {list, &Version{ETag: "e2", Modified: second, Size: 9, BlockIDs: blocks("old", "more")}, Unknown},
		"in the history":              {put, &Version{ETag: "e2", Modified: second, History: History("").Next("", put).Next("ours", theirs("e1"))}, Superseded},
		"a create in the history":     {create, &Version{ETag: "e2", Modified: second, History: History("").Next("ours", theirs("e1"))}, Superseded},
		"another took our place":      {put, &Version{ETag: "e1", Modified: second, History: History("").Next("base", theirs("e0"))}, Missed},
		"another's create":            {create, &Version{ETag: "e2", Modified: second, History: History("").Next("first", theirs("e1"))}, Unknown},
		"the history of another name": {put, &Version{ETag: "e1", Modified: second, History: History("").Next("", Attempt{Name: "g", ETag: "e0"})}, Unknown},
		"written in the same second":  {put, &Version{ETag: "e1", Modified: second}, Unknown},
		"written a second before":     {put, &Version{ETag: "e1", Modified: second.Add(-time.Second)}, Unknown},
		"written well before":         {put, &Version{ETag: "e1", Modified: second.Add(-3 * time.Second)}, Missed},
		"written well after":          {put, &Version{ETag: "e1", Modified: second.Add(time.Hour)}, Unknown},
	} {
		if got, err := Judge(c.attempt, c.now); got != c.want || err != nil {
			t.Errorf("%s: got %v, %v; want %v", name, got, err, c.want)
		}
	}
}

func TestBlockListThatCannotBeFetchedProvesNothing(t *testing.T) {
	broken := errors.New("silence")
	a := Attempt{ETag: "e0", Token: "ours", Sent: sent, Blocks: Digest(nil), NewBlock: "new"}
	for _, token := range []string{"ours", "theirs"} {
		now := &Version{ETag: "e1", Token: token, Modified: sent, BlockIDs: func() ([]string, error) { return nil, broken }}
		if got, err := Judge(a, now); got != Unknown || !errors.Is(err, broken) {
			t.Errorf("with the token %s: got %v, %v", token, got, err)
		}
	}
}

func TestHistoryKeepsTheNewestEntries(t *testing.T) {
	h := History("junk")
	for i := range 100 {
		h = h.Next(fmt.Sprint(i-1), Attempt{Name: "f", ETag: fmt.Sprint("e", i), Token: fmt.Sprint(i)})
	}
	for i := range 100 {
		want := i >= 100-maxEntries
		if h.HasToken(fmt.Sprint(i)) != want || h.replaced("f", fmt.Sprint("e", i)) != want {
			t.Errorf("write %d: in the history is not %v", i, want)
		}
	}
}
