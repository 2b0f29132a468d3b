package configfile

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/units"
)

// decoder fills Settings from a document. Its errors name a key and never show a value, which may be a secret.
type decoder struct {
	*Settings
	everyVolume Table
}

// fields maps a table's keys to where their values go: a *string, *bool, *int, *[]string, size or reader.
type fields map[string]any

type (
	size   struct{ *int }
	reader func(key string, value any) error
)

func fault(key, format string, args ...any) error {
	return &millrace.ConfigError{Key: key, Err: fmt.Errorf(format, args...)}
}

func (d *decoder) document(document Table) (err error) {
	// A later format may have keys that this one lacks, so its version is the error to report.
	if version, stated := document["version"].(int64); stated && version != Version {
		return fault("version", "this release reads only version = %d", Version)
	}
	e := &d.Engine
	if err := read("", document, fields{
		"version": new(int), "name": &d.Name, "state_dir": &d.StateDir, "listen": &d.Listen, "allow": &d.Allow,
		"protocols": &d.Protocols, "ports": reader(d.ports), "fabric": &d.Fabric,
		"metrics": &d.Metrics, "log_format": &d.LogFormat, "volume": each(d.volume),
		"engine": fields{
			"vectors": &e.Vectors, "spin": &e.Spin, "pin": &e.Pin, "max_connections": &e.MaxConnections,
			"buffer_limit": size{&e.BufferLimit}, "poll_batch": &e.PollBatch,
			"private_cqs": &e.PrivateCQs, "private_receives": &e.PrivateReceives,
		},
	}); err != nil {
		return err
	}
	if !slices.Contains([]string{"", "text", "json"}, d.LogFormat) {
		return fault("log_format", "unknown log format %q: choose text or json", d.LogFormat)
	}
	if host, _, err := net.SplitHostPort(d.Metrics); d.Metrics != "" && (err != nil || host == "") {
		return fault("metrics", "metrics needs an address and a port, such as 127.0.0.1:9420, and not %q", d.Metrics)
	}
	d.StateDir, err = d.resolve("state_dir", d.StateDir)
	return err
}

func (d *decoder) ports(key string, value any) error {
	table, ok := value.(Table)
	if !ok {
		return fault(key, "ports must be a table, such as { nvme = 4421 }")
	}
	d.Ports = map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(table)) {
		var port int
		if err := store(join(key, name), name, table[name], &port); err != nil {
			return err
		}
		d.Ports[name] = port
	}
	return nil
}

func (d *decoder) volume(key string, value any) error {
	var v millrace.Volume
	s := &v.Secrets
	err := d.storage(key, value, &v.Source, fields{
		"name": &v.Name, "read_only": &v.ReadOnly, "block_size": size{&v.BlockSize}, "direct": &v.Direct,
		"no_root_squash": &v.NoRootSquash, "allow": &v.Allow,
		"secrets": fields{
			"chap_user": &s.CHAPUser, "chap_secret": &s.CHAPSecret,
			"mutual_chap_user": &s.MutualCHAPUser, "mutual_chap_secret": &s.MutualCHAPSecret,
			"nvme_host_key": &s.NVMeHostKey, "nvme_controller_key": &s.NVMeControllerKey,
		},
		"disk": each(func(key string, value any) error {
			var disk millrace.Disk
			err := d.storage(key, value, &disk.Source, fields{
				"lun": &disk.LUN, "read_only": &disk.ReadOnly, "block_size": size{&disk.BlockSize}, "direct": &disk.Direct,
			})
			v.Disks = append(v.Disks, disk)
			return err
		}),
	})
	if err == nil && v.Allow != nil && len(v.Allow) == 0 { // the library would take the server's rules
		return fault(join(key, "allow"), "an empty allow is unclear: leave it out to use the server's rules, or remove the volume")
	}
	d.Volumes = append(d.Volumes, v)
	return err
}

// storage reads what volumes and disks have in common.
func (d *decoder) storage(key string, value any, source *string, known fields) (err error) {
	known["source"] = source
	if err := read(key, value, known); err != nil {
		return err
	}
	for name, value := range d.everyVolume {
		if into := known[name]; into != nil {
			if err := store("", name, value, into); err != nil {
				return err
			}
		}
	}
	if *source == "" {
		return fault(key, "source is missing: name a file, a block device, a folder or mem:SIZE")
	}
	if millrace.IsPath(*source) {
		*source, err = d.resolve(join(key, "source"), *source)
	}
	return err
}

func each(element reader) reader {
	return func(key string, value any) error {
		list, ok := value.([]any)
		if !ok {
			header := strings.Join(slices.DeleteFunc(strings.Split(key, "."), func(part string) bool { return part[0] <= '9' }), ".")
			return fault(key, "there can be several of these, so start each with [[%s]]", header)
		}
		for i, value := range list {
			if err := element(join(key, i), value); err != nil {
				return err
			}
		}
		return nil
	}
}

func read(at string, value any, known fields) error {
	table, ok := value.(Table)
	keys := strings.Join(slices.Sorted(maps.Keys(known)), ", ")
	if !ok {
		return fault(at, "a table is needed here, with some of the keys %s", keys)
	}
	for _, name := range slices.Sorted(maps.Keys(table)) {
		if known[name] == nil {
			return fault(join(at, name), "unknown key %q: here there can be %s", name, keys)
		}
		if err := store(join(at, name), name, table[name], known[name]); err != nil {
			return err
		}
	}
	return nil
}

func store(key, name string, value, into any) (err error) {
	var ok bool
	var wanted string
	switch into := into.(type) {
	case reader:
		return into(key, value)
	case fields:
		return read(key, value, into)
	case *string:
		*into, _ = value.(string)
		ok, wanted = *into != "", "text in quotes, and not empty"
	case *bool:
		*into, ok = value.(bool)
		wanted = "true or false, without quotes"
	case *int:
		number, whole := value.(int64)
		*into, ok, wanted = int(number), whole && number >= 0, "a whole number from 0 up, without quotes"
	case size:
		bytes, err := units.ParseSize(fmt.Sprint(value))
		*into.int, ok, wanted = int(bytes), err == nil, `a size, such as 4096, "4k" or "1.5 GiB"`
	case *[]string:
		list, isList := value.([]any)
		if !isList {
			list = []any{value}
		}
		*into, ok = make([]string, len(list)), true
		for i := 0; i < len(list) && err == nil; i++ {
			err = store(join(key, i), "each entry of "+name, list[i], &(*into)[i])
		}
	}
	if !ok {
		return fault(key, "%s must be %s", name, wanted)
	}
	return err
}
