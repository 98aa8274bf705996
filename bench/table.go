package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"blobfused/internal/testbed"
)

// markdown is padded so that it also reads well on a terminal.
func (r *report) markdown() string {
	overview := [][]string{slices.Concat([]string{"Workload"}, r.Systems, []string{"Ratio", "Target", "Verdict"})}
	details := [][]string{{"Workload", "System", "Runs", "Spread", "Requests", "Down", "Up", "CPU", "Memory"}}
	var failures strings.Builder
	for _, c := range r.Workloads {
		row := []string{c.Title}
		for _, system := range r.Systems {
			switch s := c.of(system); {
			case s == nil:
				row = append(row, "-")
			case s.Error != "":
				row = append(row, s.absence())
				fmt.Fprintf(&failures, "\n%s has no figure for `%s`: %q\n", system, c.Name, s.Error)
			default:
				row, details = append(row, c.format(s.Median)), append(details, r.detail(c, s))
			}
		}
		overview = append(overview, append(row, c.ratio(), c.Goal.String(), c.verdict()))
	}
	return r.setting() + "\n\n" + table(overview) + failures.String() +
		"\nThe spread of the runs, and what the median run cost:\n\n" + table(details)
}

func (r *report) setting() string {
	var versions []string
	for _, name := range slices.Sorted(maps.Keys(r.Versions)) {
		versions = append(versions, name+" "+r.Versions[name])
	}
	return fmt.Sprintf("%s; medians of up to %d runs; %s.\n%s.", r.Storage, r.Runs, r.Date, strings.Join(append([]string{r.Machine}, versions...), "; "))
}

func (r *report) detail(c comparison, s *summary) []string {
	row := []string{"`" + c.Name + "`", s.System, strconv.Itoa(len(s.Samples)), c.format(s.Min) + " to " + c.format(s.Max), "-", "-", "-", "-", "-"}
	if r.Counted {
		row[4], row[5], row[6] = strconv.Itoa(s.Typical.Requests), size(float64(s.Typical.Down)), size(float64(s.Typical.Up))
	}
	if s.System != floor {
		row[7], row[8] = seconds(s.Typical.CPUSeconds), size(float64(s.Typical.Memory))
	}
	return row
}

func (c comparison) ratio() string {
	if c.Ratio == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f", c.Ratio)
}

func (c comparison) verdict() string {
	switch {
	case !c.Judged:
		return "-"
	case len(c.Misses) > 0:
		return "missed: " + strings.Join(c.Misses, ", ")
	}
	return "met"
}

func (g goal) String() string {
	if g.Memory > 0 {
		return size(float64(g.Memory))
	}
	text := fmt.Sprintf("%.2f", g.Ratio)
	if g.Down > 0 {
		text += ", " + size(float64(g.Down)) + " down"
	}
	if g.LessCPU {
		text += ", less CPU"
	}
	return text
}

func table(rows [][]string) string {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	var rule []string
	for _, width := range widths {
		rule = append(rule, strings.Repeat("-", width))
	}
	var b strings.Builder
	for _, row := range slices.Insert(rows, 1, rule) {
		for i, cell := range row {
			fmt.Fprintf(&b, "| %-*s ", widths[i], cell)
		}
		b.WriteString("|\n")
	}
	return b.String()
}

func seconds(s float64) string {
	if s < 1 {
		return fmt.Sprintf("%.3f s", s)
	}
	return fmt.Sprintf("%.2f s", s)
}

func size(n float64) string {
	switch {
	case n < kib:
		return fmt.Sprintf("%.0f B", n)
	case n < mib:
		return fmt.Sprintf("%.0f KiB", n/kib)
	case n < 10*mib:
		return fmt.Sprintf("%.2g MiB", n/mib)
	}
	return fmt.Sprintf("%.0f MiB", n/mib)
}

func kinds(counts map[testbed.Kind]int) string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s=%d", kind, counts[kind]))
	}
	return strings.Join(parts, " ")
}
