package iscsihost

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/iscsi"
)

// secrets is what this host proves, and what it has the target prove.
type secrets struct{ own, mutual iscsi.Credentials }

// assignments reads lines of the form NAME=VALUE.
func assignments(file []byte) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(string(file)) {
		if name, value, found := strings.Cut(strings.TrimSpace(line), "="); found {
			values[name] = value
		}
	}
	return values
}

// loadSecrets reads the URL's file, or without one the environment. Its errors quote nothing from either.
func loadSecrets(t initiator.Target) (s secrets, err error) {
	get := os.Getenv
	if t.Options.Get("secrets_file") != "" {
		data, err := t.ReadSecrets("secrets_file")
		if err != nil {
			return s, fmt.Errorf("cannot read secrets_file: %w", err)
		}
		values := assignments(data)
		if get = func(name string) string { return values[name] }; get("MILLRACE_CHAP_SECRET") == "" {
			return s, errors.New("secrets_file does not set MILLRACE_CHAP_SECRET")
		}
	}
	s.own = iscsi.Credentials{User: get("MILLRACE_CHAP_USER"), Secret: get("MILLRACE_CHAP_SECRET")}
	s.mutual = iscsi.Credentials{User: get("MILLRACE_MUTUAL_CHAP_USER"), Secret: get("MILLRACE_MUTUAL_CHAP_SECRET")}
	switch {
	case (s.own.User == "") != (s.own.Secret == ""):
		err = errors.New("CHAP needs both MILLRACE_CHAP_USER and MILLRACE_CHAP_SECRET")
	case s.mutual == iscsi.Credentials{}:
	case s.mutual.User == "" || s.mutual.Secret == "" || s.own.Secret == "":
		err = errors.New("mutual CHAP needs MILLRACE_MUTUAL_CHAP_USER and MILLRACE_MUTUAL_CHAP_SECRET, beside this host's own")
	case s.mutual.Secret == s.own.Secret:
		err = errors.New("the two secrets of mutual CHAP must differ")
	}
	return s, err
}
