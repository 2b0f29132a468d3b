package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/millrace-storage/millrace"
)

// printable escapes whatever a terminal would act on, in text that a peer or a file name may have supplied.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// printableJSON escapes what JSON allows in a string but a terminal would act on, such as the C1 controls. It takes
// whole values.
type printableJSON struct{ out io.Writer }

func (w printableJSON) Write(p []byte) (int, error) {
	var escaped []byte
	for _, r := range string(p) {
		if r == '\n' || unicode.IsPrint(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	if _, err := w.out.Write(escaped); err != nil {
		return 0, err
	}
	return len(p), nil
}

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(printableJSON{w})
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(os.Stderr, nil)) }

func newClient() *millrace.Client { return &millrace.Client{Logger: newLogger()} }

func printEndpoints(out io.Writer, endpoints []millrace.Endpoint) {
	carriers := map[string]string{
		"tcp": "TCP", "software": "software RDMA (iWARP)", "hardware": "RDMA card", "hardware+software": "RDMA card, and software RDMA (iWARP)",
	}
	for _, e := range endpoints {
		fmt.Fprintf(out, "%s  on %s\n", e.URL, carriers[e.Fabric])
		if e.Connect != "" {
			fmt.Fprintf(out, "    %s\n", e.Connect)
		}
	}
}
