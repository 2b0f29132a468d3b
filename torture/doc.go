// Package torture holds the tests that check every protocol against a model of a disk, with and without faults.
// They run briefly under go test, and at length under make torture. See docs/reliability.md.
package torture
