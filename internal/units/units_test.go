package units

import (
	"strconv"
	"testing"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "512": 512, "512B": 512, "4k": 4096, "4K": 4096, "4KiB": 4096, "4 kb": 4096, " 4Ki ": 4096, "1.5G": 3 << 29, "0.1k": 102, "7E": 7 << 60,
		"": -1, "k": -1, "-1": -1, "1.5": -1, "1,5G": -1, "4x": -1, "8E": -1, "1e3": -1, "0x10": -1,
	} {
		if got, err := ParseSize(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("1.5 GiB")
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := ParseSize(text); err == nil {
			if again, err := ParseSize(strconv.FormatInt(size, 10)); err != nil || again != size {
				t.Fatalf("%q gave %d", text, size)
			}
		}
	})
}
