package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"blobfused/internal/control"
)

const statusUsage = `Usage: blobfused status [--json]

Shows the supervisor's mounts, caches and uploads. It fails if no supervisor runs.
`

func runStatus(ctx context.Context, args []string) error {
	flags := newFlags("status")
	asJSON := flags.Bool("json", false, "print everything, as JSON")
	if err := parseOnlyFlags(flags, statusUsage, args); err != nil {
		return err
	}
	status, err := supervisorStatus(ctx)
	if err != nil {
		return err
	} else if *asJSON {
		return printJSON(status)
	}
	printStatus(os.Stdout, status)
	return nil
}

func printStatus(w io.Writer, s control.Status) {
	fmt.Fprintf(w, "Supervisor %d, worker %d, version %s, up %v\nLog: %s\n",
		s.PID, s.WorkerPID, s.Version, time.Since(s.Started).Round(time.Second), s.Log)
	if s.WorkerRestarts > 0 {
		fmt.Fprintf(w, "Worker restarts: %d; the last time, %s\n", s.WorkerRestarts, printable(s.LastRestart))
	}
	if s.WorkerError != "" {
		fmt.Fprintf(w, "Caches and uploads are not shown: %s\n", printable(s.WorkerError))
	}

	fmt.Fprintln(w)
	printMounts(w, s.Mounts)
	if len(s.Caches) > 0 {
		fmt.Fprintln(w)
		printCaches(w, s.Caches)
	}

	var requests []string
	for _, kind := range slices.Sorted(maps.Keys(s.Requests)) {
		if s.Requests[kind] > 0 {
			requests = append(requests, fmt.Sprint(s.Requests[kind], " ", kind))
		}
	}
	if len(requests) > 0 {
		fmt.Fprintf(w, "\nStorage requests: %s\n", strings.Join(requests, ", "))
	}
	entries := map[string]int{}
	for _, e := range s.Journal {
		entries[e.State]++
	}
	if len(s.Journal) > 0 {
		fmt.Fprintf(w, "Not in storage: %d open, %d pending, %d kept; see \"blobfused recover\"\n",
			entries["open"], entries["pending"], entries["kept"])
	}
}

func printMounts(w io.Writer, mounts []control.MountStatus) {
	if len(mounts) == 0 {
		fmt.Fprintln(w, "No mounts.")
		return
	}
	rows := [][]string{{"MOUNT", "CONTAINER", "MODE", "STATE", "PENDING", "OPERATIONS"}}
	pods := slices.ContainsFunc(mounts, func(m control.MountStatus) bool { return m.Pod != "" })
	if pods {
		rows[0] = append(rows[0], "NAMESPACE", "POD")
	}
	for _, m := range mounts {
		var operations uint64
		for _, n := range m.Operations {
			operations += n
		}
		row := []string{
			m.Path, path.Join(m.Account, m.Container, m.Subdirectory), mode(m), m.State,
			strconv.Itoa(m.PendingUploads), strconv.FormatUint(operations, 10),
		}
		if pods {
			row = append(row, m.Namespace, m.Pod)
		}
		rows = append(rows, row)
	}
	printTable(w, rows)
	for _, m := range mounts {
		if m.LeaseLost {
			fmt.Fprintf(w, "%s has lost its lease, and refuses writes until it is mounted anew\n", printable(m.Path))
		}
		if m.LastError != "" {
			when := ""
			if !m.LastErrorTime.IsZero() {
				when = ", " + humanize.Time(m.LastErrorTime)
			}
			fmt.Fprintf(w, "Last error of %s%s: %s\n", printable(m.Path), when, printable(m.LastError))
		}
	}
}

func mode(m control.MountStatus) string {
	mode := "rw"
	if m.ReadOnly {
		mode = "ro"
	}
	if m.WriteBack {
		mode += ",write-back"
	}
	if m.Exclusive {
		mode += ",exclusive"
	}
	return mode
}

func printCaches(w io.Writer, caches []control.CacheReport) {
	rows := [][]string{{"CACHE", "USED", "LIMIT", "HIT RATE", "FOLDER"}}
	for _, c := range caches {
		rate := ""
		if read := c.HitBytes + c.MissBytes; read > 0 {
			rate = fmt.Sprintf("%.0f%%", 100*float64(c.HitBytes)/float64(read))
		}
		rows = append(rows, []string{c.Account + "/" + c.Container, size(c.UsedBytes), size(c.LimitBytes), rate, c.Path})
	}
	printTable(w, rows)
}
