package rnbd

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// Port is where RNBD servers listen unless told otherwise.
const Port = 1234

var mapOptions = []string{"sessname", "path", "device_path", "dest_port", "access_mode", "nr_poll_queues"}

// URLOf translates what Linux takes in its map_device file. Whoever opens the URL checks the values.
func URLOf(mapString string) (string, error) {
	options := url.Values{}
	for field := range strings.FieldsSeq(mapString) {
		name, value, _ := strings.Cut(field, "=")
		switch {
		case !slices.Contains(mapOptions, name):
			return "", fmt.Errorf("unknown option %q: choose from %s", name, strings.Join(mapOptions, ", "))
		case value == "":
			return "", fmt.Errorf("%s needs a value", name)
		case name != "path" && options.Has(name):
			return "", fmt.Errorf("%s is given twice", name)
		}
		options.Add(name, value)
	}
	for _, name := range mapOptions[:3] {
		if !options.Has(name) {
			return "", fmt.Errorf("%s is missing: write at least sessname=NAME path=ip:ADDRESS device_path=VOLUME", name)
		}
	}
	port, err := strconv.ParseUint(cmp.Or(options.Get("dest_port"), strconv.Itoa(Port)), 10, 16)
	if err != nil || port == 0 {
		return "", fmt.Errorf("dest_port is 1 to 65535, not %q", options.Get("dest_port"))
	}
	u, paths := url.URL{Scheme: "rnbd", Path: "/" + strings.TrimLeft(options.Get("device_path"), "/")}, options["path"]
	for _, name := range []string{"path", "device_path", "dest_port"} {
		options.Del(name)
	}
	for i, path := range paths {
		source, destination, err := parsePath(path)
		if err != nil {
			return "", err
		}
		switch address := netip.AddrPortFrom(destination, uint16(port)).String(); {
		case i > 0 && source.IsValid():
			options.Add("path", source.String()+","+address)
		case i > 0:
			options.Add("path", address)
		case source.IsValid():
			options.Set("source", source.String())
			fallthrough
		default:
			u.Host = address
		}
	}
	u.RawQuery = options.Encode()
	return u.String(), nil
}

// parsePath reads [ip:SOURCE,]ip:DESTINATION. Like Linux, it takes an @ for the comma.
func parsePath(path string) (source, destination netip.Addr, err error) {
	parts := strings.Split(strings.Replace(path, "@", ",", 1), ",")
	for _, part := range parts {
		text, isIP := strings.CutPrefix(part, "ip:")
		source = destination
		if destination, err = netip.ParseAddr(text); err != nil || !isIP || len(parts) > 2 {
			return source, destination, fmt.Errorf("a path is [ip:SOURCE,]ip:DESTINATION, not %q; gid: addresses are not supported", path)
		}
	}
	return source, destination, nil
}
