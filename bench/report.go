package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// report is results.json.
type report struct {
	Format    int               `json:"format"`
	Date      string            `json:"date"`
	Machine   string            `json:"machine"`
	Storage   string            `json:"storage"`
	Counted   bool              `json:"counted"` // whether a proxy counted requests and bytes
	Runs      int               `json:"runs"`
	Scale     scale             `json:"scale"`
	Systems   []string          `json:"systems"`
	Versions  map[string]string `json:"versions"`
	Workloads []comparison      `json:"workloads"`
}

// comparison is one workload across the systems.
type comparison struct {
	Name     string    `json:"name"`
	Title    string    `json:"title"`
	Goal     goal      `json:"target"`
	Results  []summary `json:"results"`
	BestPeer string    `json:"best_peer,omitempty"`
	Ratio    float64   `json:"ratio,omitempty"`
	Judged   bool      `json:"judged"` // false if blobfused, or a peer that the target needs, has no figure
	Misses   []string  `json:"misses,omitempty"`

	format func(float64) string
}

// summary's scores are seconds, or bytes for idle mounts.
type summary struct {
	result
	Median  float64 `json:"median"`
	Min     float64 `json:"min"`
	Max     float64 `json:"max"`
	Typical sample  `json:"median_run"`
}

func newReport(o options, systems []system) *report {
	r := &report{
		Format: 1, Date: time.Now().UTC().Format(time.DateOnly), Machine: machine(), Counted: !o.account,
		Storage: fmt.Sprintf("Azurite behind %d ms and %s/s a request", link.Latency.Milliseconds(), size(float64(link.Bandwidth))),
		Runs:    o.runs, Scale: o.scale, Versions: map[string]string{},
	}
	if o.account {
		r.Storage = "A storage account"
	}
	for _, s := range systems {
		r.Systems = append(r.Systems, s.name)
		if s.version != "" {
			r.Versions[strings.Split(s.name, "-")[0]] = s.version
		}
	}
	return r
}

func machine() string {
	var name unix.Utsname
	var info unix.Sysinfo_t
	_, _ = unix.Uname(&name), unix.Sysinfo(&info) // they fail only on a bad pointer
	release, _, _ := strings.Cut(unix.ByteSliceToString(name.Release[:]), "-")
	return fmt.Sprintf("%d %s cores, %.0f GiB of memory, Linux %s", runtime.NumCPU(), runtime.GOARCH,
		float64(info.Totalram)*float64(info.Unit)/(1<<30), release)
}

func summarize(w workload, r result) summary {
	s := summary{result: r}
	if r.Error != "" {
		return s
	}
	sorted := slices.SortedFunc(slices.Values(r.Samples), func(a, b sample) int { return cmp.Compare(w.score(a), w.score(b)) })
	n := len(sorted)
	s.Min, s.Max, s.Typical = w.score(sorted[0]), w.score(sorted[n-1]), sorted[n/2]
	s.Median = (w.score(sorted[(n-1)/2]) + w.score(sorted[n/2])) / 2
	return s
}

func compare(w workload, results []result) comparison {
	c := comparison{Name: w.name, Title: w.title, Goal: w.goal, format: w.format}
	var peer *summary
	for _, r := range results {
		s := summarize(w, r)
		c.Results = append(c.Results, s)
		if s.Error == "" && isPeer(s.System) && (peer == nil || s.Median < peer.Median) {
			peer = &s
		}
	}
	own := c.of(ours)
	if peer != nil {
		c.BestPeer = peer.System
	}
	if own == nil || own.Error != "" {
		return c
	}
	miss := func(missed bool, what string) {
		if missed {
			c.Misses = append(c.Misses, what)
		}
	}
	if peer != nil {
		c.Ratio = own.Median / peer.Median
		miss(w.goal.Ratio > 0 && c.Ratio > w.goal.Ratio, "time")
		miss(w.goal.LessCPU && own.Typical.CPUSeconds >= peer.Typical.CPUSeconds, "CPU")
	}
	miss(w.goal.Down > 0 && own.Typical.Down > w.goal.Down, "bytes")
	miss(w.goal.Memory > 0 && own.Typical.Memory > w.goal.Memory, "memory")
	c.Judged = peer != nil || w.goal.Ratio == 0 || len(c.Misses) > 0
	return c
}

// absence stands in for the figure of a result that has an error.
func (r result) absence() string {
	if r.Stopped {
		return "stopped"
	}
	return "failed"
}

func (c comparison) of(system string) *summary {
	if i := slices.IndexFunc(c.Results, func(s summary) bool { return s.System == system }); i >= 0 {
		return &c.Results[i]
	}
	return nil
}

// ownFailures are what makes the harness fail. A peer's failure, like a missed target, is a result.
func (r *report) ownFailures() (err error) {
	for _, c := range r.Workloads {
		for _, s := range c.Results {
			if s.Error != "" && !isPeer(s.System) {
				err = errors.Join(err, fmt.Errorf("%s failed %s: %s", s.System, c.Name, s.Error))
			}
		}
	}
	return err
}

func (r *report) save(dir string) error {
	data, err := json.MarshalIndent(r, "", "  ")
	if err := errors.Join(err, os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "results.json"), append(data, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "results.md"), []byte(r.markdown()), 0o644),
		os.WriteFile(filepath.Join(dir, "results.svg"), []byte(r.chart()), 0o644))
}

const (
	beginMark = "<!-- begin results: written by bench --docs -->\n"
	endMark   = "<!-- end results -->\n"
)

// publish replaces the marked part of a page, and the chart that has the page's name.
func (r *report) publish(page string) error {
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(text), beginMark)
	_, after, found := strings.Cut(rest, endMark)
	if !found {
		return fmt.Errorf("%s lacks the lines %q and %q", page, beginMark, endMark)
	}
	chart := strings.TrimSuffix(page, filepath.Ext(page)) + ".svg"
	image := fmt.Sprintf("![The medians of the table below, as bars](%s)\n\n", filepath.Base(chart))
	return errors.Join(
		os.WriteFile(chart, []byte(r.chart()), 0o644),
		os.WriteFile(page, []byte(before+beginMark+image+r.markdown()+endMark+after), 0o644))
}
