package keeper

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"blobfused/internal/control"
)

const (
	scrapeTimeout = 15 * time.Second
	maxScrapes    = 4
)

// serveMetrics serves /metrics for the life of the keeper, if the operator asks.
func (k *Keeper) serveMetrics() error {
	if k.settings.MetricsAddress == "" {
		return nil
	}
	l, err := new(net.ListenConfig).Listen(k.life, "tcp", k.settings.MetricsAddress)
	if err != nil {
		return fmt.Errorf("cannot serve metrics: %w; change metrics-address in %s", err, k.settings.File)
	}
	k.metrics = l.Addr().String()
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(func() (control.Status, error) { return k.Status(k.life) }))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	server := &http.Server{Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout}
	context.AfterFunc(k.life, func() { _ = server.Close() })
	k.tasks.Go(func() { _ = server.Serve(l) }) // it returns when closed
	return nil
}

// collector turns a status into metrics at each scrape.
type collector func() (control.Status, error)

// Describe says nothing, which the registry takes as "see what Collect gives".
func (collector) Describe(chan<- *prometheus.Desc) {}

func (status collector) Collect(out chan<- prometheus.Metric) {
	s, err := status()
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}
	emitter := func(kind prometheus.ValueType) func(string, string, float64, prometheus.Labels) {
		return func(name, help string, value float64, labels prometheus.Labels) {
			// Label values have been through JSON, so they are valid UTF-8.
			if m, err := prometheus.NewConstMetric(prometheus.NewDesc("blobfused_"+name, help, nil, labels), kind, value); err == nil {
				out <- m
			}
		}
	}
	gauge, counter := emitter(prometheus.GaugeValue), emitter(prometheus.CounterValue)

	gauge("build_info", "The running version.", 1, prometheus.Labels{"version": s.Version})
	gauge("worker_up", "Whether the worker answers.", flag(s.WorkerError == ""), nil)
	counter("worker_restarts_total", "Workers that crashed, were killed or stopped answering.", float64(s.WorkerRestarts), nil)
	counter("upgrades_total", "Upgrades since the supervisor started.", float64(s.Upgrades), nil)
	for kind, n := range s.Requests {
		counter("storage_requests_total", "Requests sent to storage, retries included.", float64(n), prometheus.Labels{"kind": kind})
	}

	for _, m := range s.Mounts {
		labels := func(more ...string) prometheus.Labels {
			l := prometheus.Labels{"id": m.ID, "path": m.Path} // a path may have a draining mount beside a live one
			for i := 0; i < len(more); i += 2 {
				l[more[i]] = more[i+1]
			}
			return l
		}
		gauge("mount_info", "A mount and its state.", 1,
			labels("account", m.Account, "container", m.Container, "state", m.State, "namespace", m.Namespace, "pod", m.Pod))
		gauge("mount_pending_uploads", "Closed files that are not yet in storage.", float64(m.PendingUploads), labels())
		gauge("mount_inodes", "Files and directories that the kernel knows.", float64(m.Inodes), labels())
		gauge("mount_lease_lost", "Whether an exclusive mount has lost its lease.", flag(m.LeaseLost), labels())
		for op, n := range m.Operations {
			counter("fuse_operations_total", "Requests from the kernel.", float64(n), labels("operation", op))
		}
	}

	for _, c := range s.Caches {
		labels := prometheus.Labels{"account": c.Account, "container": c.Container, "path": c.Path}
		gauge("cache_used_bytes", "Disk used by a container's cache.", float64(c.UsedBytes), labels)
		gauge("cache_limit_bytes", "The most that it may use.", float64(c.LimitBytes), labels)
		counter("cache_hit_bytes_total", "Bytes read without waiting for storage.", float64(c.HitBytes), labels)
		counter("cache_miss_bytes_total", "Bytes read after waiting for storage.", float64(c.MissBytes), labels)
	}

	if s.WorkerError != "" {
		return // zeros would say that nothing is kept
	}
	entries, bytes := map[string]int{"open": 0, "pending": 0, "kept": 0}, map[string]int64{}
	for _, e := range s.Journal {
		entries[e.State]++
		bytes[e.State] += e.Size
	}
	for state, n := range entries {
		labels := prometheus.Labels{"state": state}
		gauge("journal_entries", "Changes that are on local disk and not in storage.", float64(n), labels)
		gauge("journal_bytes", "The size of those files.", float64(bytes[state]), labels)
	}
}

func flag(set bool) float64 {
	if set {
		return 1
	}
	return 0
}
