// Package spelling finds a file whose accents are encoded otherwise than they were typed, as macOS does.
package spelling

import (
	"os"

	"golang.org/x/text/unicode/norm"
)

// Existing returns path, unless nothing has that name and something has its composed or decomposed form.
func Existing(path string) string {
	for _, form := range []string{path, norm.NFC.String(path), norm.NFD.String(path)} {
		if _, err := os.Lstat(form); !os.IsNotExist(err) {
			return form
		}
	}
	return path
}
