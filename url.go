package millrace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/protocol"
)

// commonOptions are the query parameters of every scheme.
var commonOptions = []string{"path", "source", "fabric", "nr_io_queues", "nr_poll_queues", "mp_policy", "io_timeout", "reconnect_timeout"}

var policies = map[string]initiator.Policy{
	"": initiator.FewestInFlight, "min-inflight": initiator.FewestInFlight,
	"round-robin": initiator.RoundRobin, "min-latency": initiator.LowestLatency,
}

// location is a parsed URL.
type location struct {
	protocol *protocol.Protocol
	target   initiator.Target
	options  initiator.Options // without routes
	paths    []string          // each [SOURCE,]HOST[:PORT]
	port     uint16
	fabric   engine.Fabric
	display  string // without the query
}

// IsURL reports whether text is meant as a URL rather than as a file's path, even if its scheme is mistyped.
func IsURL(text string) bool {
	scheme, _, found := strings.Cut(text, "://")
	if !found {
		scheme, _, found = strings.Cut(text, ":/")
		_, _, err := bindingOf(scheme)
		return found && err == nil
	}
	return scheme != "" && !strings.Contains(scheme, "/")
}

func parseURL(text string) (*location, error) {
	const example = "write it as in nvme+rdma://HOST/NAME"
	u, err := url.Parse(strings.TrimSpace(text))
	switch {
	case err != nil && strings.Contains(text, "@"), err == nil && (u.User != nil || u.Fragment != ""):
		return nil, errors.New("a URL takes no user, password or #: options follow a ?, and a # in a name is %23")
	case err != nil: // only its cause, since it quotes the whole URL
		return nil, fmt.Errorf("bad URL: %w: %s", errors.Unwrap(err), example)
	case u.Scheme == "" || u.Hostname() == "":
		return nil, fmt.Errorf("the URL has no scheme or no host: %s", example)
	}
	l := &location{display: (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String()}
	var binding protocol.Binding
	if l.protocol, binding, err = bindingOf(u.Scheme); err != nil {
		return nil, err
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("bad URL options: %w", err)
	}
	known := slices.Concat(commonOptions, l.protocol.Options)
	for option, values := range query {
		if !slices.Contains(known, option) {
			return nil, fmt.Errorf("unknown URL option %q: %s takes %s", option, u.Scheme, strings.Join(known, ", "))
		}
		if len(values) > 1 && option != "path" {
			return nil, fmt.Errorf("the URL sets %s twice", option)
		}
	}
	l.target = initiator.Target{Scheme: u.Scheme, Name: strings.Trim(u.Path, "/"), Options: query}
	if l.port, err = parsePort(u.Port(), binding.Port); err != nil {
		return nil, err
	}
	l.paths = append([]string{u.Host}, query["path"]...)
	if query.Has("source") {
		l.paths[0] = query.Get("source") + "," + u.Host
	}
	return l, l.parseOptions(query)
}

func (l *location) parseOptions(query url.Values) (err error) {
	o := &l.options
	if l.protocol.QueuePerCore {
		o.Queues = runtime.NumCPU()
	}
	for option, number := range map[string]*int{"nr_io_queues": &o.Queues, "nr_poll_queues": &o.PollQueues} {
		if value := query.Get(option); query.Has(option) {
			if *number, err = strconv.Atoi(value); err != nil {
				return fmt.Errorf("%s is a number, not %q", option, value)
			}
		}
	}
	for option, length := range map[string]*time.Duration{"io_timeout": &o.IOTimeout, "reconnect_timeout": &o.ReconnectTimeout} {
		if value := query.Get(option); query.Has(option) {
			if *length, err = time.ParseDuration(value); err != nil || *length < time.Millisecond || *length > 1e6*time.Hour {
				return fmt.Errorf("%s is a time such as 30s, not %q", option, value)
			}
		}
	}
	var known bool
	if o.Policy, known = policies[query.Get("mp_policy")]; !known {
		return fmt.Errorf("mp_policy is min-inflight, round-robin or min-latency, not %q", query.Get("mp_policy"))
	}
	l.fabric, err = engine.ParseFabric(query.Get("fabric"))
	return err
}

func parsePort(text string, otherwise uint16) (uint16, error) {
	if text == "" {
		return otherwise, nil
	}
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%q is not a port: choose 1 to 65535", text)
	}
	return uint16(port), nil
}

// parseHost reads an IP address, with or without brackets.
func parseHost(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"))
	return address.Unmap(), err
}

// route resolves [SOURCE,]HOST[:PORT]. A host name gives its first IPv4 address, or else its first.
func (l *location) route(ctx context.Context, path string) (route engine.Route, err error) {
	route.Fabric = l.fabric
	if source, rest, ok := strings.Cut(path, ","); ok {
		if route.Local, err = parseHost(source); err != nil {
			return route, fmt.Errorf("the source %q is not an IP address", source)
		}
		path = rest
	}
	host, portText, _ := net.SplitHostPort(path) // fails without a port
	host = cmp.Or(host, path)
	port, err := parsePort(portText, l.port)
	if err != nil {
		return route, err
	}
	address, err := parseHost(host)
	if err != nil {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return route, fmt.Errorf("cannot find the host %q: check its spelling, or give its address: %w", host, err)
		}
		address = found[max(slices.IndexFunc(found, func(a netip.Addr) bool { return a.Unmap().Is4() }), 0)].Unmap()
	}
	route.Remote = netip.AddrPortFrom(address, port)
	return route, nil
}
