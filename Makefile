LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.16.0

.PHONY: build test race lint fuzz interop bench

build:
	CGO_ENABLED=0 go build -o millrace ./cmd/millrace

test:
	go test ./...

race:
	go test -race ./...

lint:
	go vet ./...
	$(LINT) run ./...

# One target per core at a time. Shrinking each new input would take the slow ones' whole minute.
FUZZTIME ?= 1m
fuzz:
	@git grep -o '^func Fuzz[A-Za-z0-9]*' -- '*_test.go' | sed 's/:func//' | xargs -L1 -P "$$(nproc)" sh -c \
		'go test "./$$(dirname $$0)" -run "^$$" -fuzz "^$$1$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 20x -parallel 1'

# Needs root. CASES picks some of lab/cases.
interop:
	lab/interop $(CASES)

# Needs root. CASES is a regular expression; SPDK_BIN is a folder with SPDK's programs.
bench:
	bench/run $(if $(CASES),-cases '$(CASES)') $(BENCH_FLAGS)

-include $(wildcard */*.mk)
