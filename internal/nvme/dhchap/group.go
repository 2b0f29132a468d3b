package dhchap

import (
	"crypto/rand"
	"math/big"
	"sync"
)

const (
	nullGroup = 0 // no Diffie-Hellman at all
	// exponentSize is above the 400 bits that RFC 7919 asks for with its largest group.
	exponentSize = 64
)

// groups holds the primes of RFC 7919, appendix A, by their identifiers. The generator is 2.
var groups = map[uint8]func() *big.Int{
	1: ffdhe(2048, 560316), 2: ffdhe(3072, 2625351), 3: ffdhe(4096, 5736041), 4: ffdhe(6144, 15705020), 5: ffdhe(8192, 10965728),
}

var one = big.NewInt(1)

// ffdhe computes 2^bits - 2^(bits-64) + (floor(2^(bits-130) * e) + offset) * 2^64 - 1, when first asked.
func ffdhe(bits uint, offset int64) func() *big.Int {
	return sync.OnceValue(func() *big.Int {
		const guard = 64 // bits that take up the series' rounding
		e := new(big.Int)
		for term, n := new(big.Int).Lsh(one, bits-130+guard), int64(1); term.Sign() > 0; n++ {
			e.Add(e, term)
			term.Div(term, big.NewInt(n))
		}
		p := e.Rsh(e, guard).Add(e, big.NewInt(offset)).Lsh(e, 64)
		return p.Add(p, new(big.Int).Lsh(one, bits)).Sub(p, new(big.Int).Lsh(one, bits-64)).Sub(p, one)
	})
}

// agreement is one side of one Diffie-Hellman exchange. Its exponent is never used for another, which is
// what makes math/big's variable timing harmless. The zero value is that of the null group.
type agreement struct{ prime, exponent *big.Int }

// newAgreement also returns the value to send.
func newAgreement(group uint8) (agreement, []byte) {
	if group == nullGroup {
		return agreement{}, nil
	}
	a := agreement{groups[group](), new(big.Int).SetBytes(random(exponentSize))}
	return a, a.raise(big.NewInt(2))
}

func (a agreement) raise(base *big.Int) []byte {
	return new(big.Int).Exp(base, a.exponent, a.prime).FillBytes(make([]byte, a.prime.BitLen()/8))
}

// secret returns what both sides now know. It refuses a value that would force it (RFC 7919, section 5.1).
func (a agreement) secret(theirs []byte) (secret []byte, ok bool) {
	if a.prime == nil {
		return nil, len(theirs) == 0
	}
	value := new(big.Int).SetBytes(theirs)
	if value.Cmp(one) <= 0 || value.Cmp(new(big.Int).Sub(a.prime, one)) >= 0 {
		return nil, false
	}
	return a.raise(value), true
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data) // never fails
	return data
}
