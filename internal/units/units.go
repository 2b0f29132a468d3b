// Package units reads sizes as fio and qemu-img do: always in powers of two.
package units

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

var sizeSyntax = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgtpe])(?:i?b|i)?|b)?$`)

// ParseSize reads forms such as 4096, 4k, 4 KiB and 1.5G.
func ParseSize(text string) (int64, error) {
	match := sizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return 0, fmt.Errorf("%q is not a size: write it as 4096, 4k, 64M or 1.5G", text)
	}
	size, _ := new(big.Rat).SetString(match[1]) // the syntax is checked
	if match[2] != "" {
		size.Mul(size, big.NewRat(1<<(10*(1+strings.Index("kmgtpe", match[2]))), 1))
	}
	bytes := new(big.Int).Quo(size.Num(), size.Denom())
	if !bytes.IsInt64() || match[2] == "" && !size.IsInt() {
		return 0, fmt.Errorf("%q is too large, or not whole bytes", text)
	}
	return bytes.Int64(), nil
}
