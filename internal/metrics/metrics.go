// Package metrics serves a server's status in Prometheus's format. It reads counters only when scraped.
package metrics

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/millrace-storage/millrace"
)

// Scrapers are not authenticated, so they must not be able to use up the server's descriptors.
const maxConnections = 32

// Serve answers at /metrics on address until the returned server is closed. Its Addr has the actual port.
func Serve(address string, status func() millrace.Status) (*http.Server, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot serve metrics: %w", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(status), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{
		Addr: listener.Addr().String(), Handler: routes, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxConnections)) }() // until Close
	return server, nil
}

type collector func() millrace.Status

// Describe sends nothing, since volumes and hosts come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	status := c()
	scope{out, "millrace_", nil}.emit("gaps", "Volumes and addresses that are configured but missing.", float64(len(status.Gaps)))
	for _, v := range status.Volumes {
		volume := scope{out, "millrace_volume_", prometheus.Labels{"volume": v.Name}}
		volume.counters(v.Counters)
		volume.emit("sessions", "Sessions of hosts.", float64(len(v.Hosts)))
		for _, d := range v.Disks {
			scope{out, "millrace_disk_", prometheus.Labels{"volume": v.Name, "lun": strconv.Itoa(d.LUN)}}.emit("size_bytes", "Size.", float64(d.Size))
		}
		for key, sum := range byHost(v.Hosts) {
			host := scope{out, "millrace_host_", prometheus.Labels{"volume": v.Name, "host": key.name, "address": key.address, "protocol": key.protocol}}
			host.counters(sum.Counters)
			host.emit("connections", "Open connections.", float64(sum.Connections))
		}
	}
	for i, v := range status.Vectors {
		vector := scope{out, "millrace_vector_", prometheus.Labels{"vector": strconv.Itoa(i)}}
		vector.emit("connections", "Open connections.", float64(v.Connections))
		vector.emit("wakeups_total", "Times that the loop woke from sleep.", float64(v.Wakeups))
		vector.emit("polls_total", "Polls that found completions.", float64(v.Polls))
		vector.emit("empty_polls_total", "Polls that found none.", float64(v.EmptyPolls))
		vector.emit("completions_total", "RDMA completions.", float64(v.Completions))
		vector.emit("cqs", "Shared completion queues.", float64(v.CQs))
		vector.emit("cq_entries", "Entries in completion queues.", float64(v.CQEntries))
		vector.emit("cq_reserved_entries", "Entries that connections have reserved.", float64(v.CQReserved))
		vector.emit("srq_entries", "Buffers in shared receive queues.", float64(v.SRQEntries))
		vector.emit("receive_bytes", "Memory in receive queues.", float64(v.ReceiveBytes))
		vector.emit("buffer_bytes", "Data buffers that commands hold.", float64(v.BufferBytes))
	}
}

type hostKey struct{ name, address, protocol string }

// byHost adds up the sessions that would have the same labels.
func byHost(sessions []millrace.HostStatus) map[hostKey]millrace.HostStatus {
	sums := map[hostKey]millrace.HostStatus{}
	for _, s := range sessions {
		key := hostKey{strings.ToValidUTF8(s.Name, "\uFFFD"), s.Address.String(), s.Protocol}
		sum := sums[key]
		sum.Add(s.Counters)
		sum.Connections += s.Connections
		sums[key] = sum
	}
	return sums
}

// scope is the metrics of one thing.
type scope struct {
	out    chan<- prometheus.Metric
	prefix string
	labels prometheus.Labels
}

func (s scope) emit(name, help string, value float64) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(prometheus.NewDesc(s.prefix+name, help, nil, s.labels), kind, value)
}

func (s scope) counters(c millrace.Counters) {
	s.emit("reads_total", "Reads that succeeded.", float64(c.Reads))
	s.emit("writes_total", "Writes that succeeded.", float64(c.Writes))
	s.emit("other_operations_total", "Other operations that succeeded.", float64(c.Others))
	s.emit("errors_total", "Operations that failed or were refused.", float64(c.Errors))
	s.emit("read_bytes_total", "Bytes read.", float64(c.ReadBytes))
	s.emit("written_bytes_total", "Bytes written.", float64(c.WrittenBytes))
	s.emit("busy_seconds_total", "Time that operations spent waiting for storage.", c.Busy.Seconds())
}
