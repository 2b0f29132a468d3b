package main

import (
	"encoding/json"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/units"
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

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(os.Stderr, nil)) }

func newClient() *millrace.Client { return &millrace.Client{Logger: newLogger()} }

// sizeFlag is a flag that takes forms such as 4k.
type sizeFlag struct{ value *int }

func (sizeFlag) Type() string     { return "size" }
func (f sizeFlag) String() string { return strconv.Itoa(*f.value) }

func (f sizeFlag) Set(text string) error {
	size, err := units.ParseSize(text)
	*f.value = int(size)
	return err
}

// withOption returns the URL with a query parameter added.
func withOption(url, name string, value int) string {
	separator := "?"
	if strings.Contains(url, "?") {
		separator = "&"
	}
	return url + separator + name + "=" + strconv.Itoa(value)
}
