package iscsi

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Limits of text and data.
const (
	// MaxName is the longest iSCSI name.
	MaxName = 223
	// LoginSegment is the most data in a PDU until the login is over, and in any iSER message.
	LoginSegment = 8 << 10
	// MaxSegment is the most data in a PDU other than Data-In.
	MaxSegment = 64 << 10
	// MaxBurst is the most data in one sequence, and in a Data-In.
	MaxBurst = 1 << 20

	maxKey = 63
)

// Pair is one key and its value.
type Pair struct{ Key, Value string }

// Text is the keys of a login or text exchange, in order.
type Text []Pair

// ParseText reads pairs that each end with a zero byte.
func ParseText(data []byte) (text Text, err error) {
	if len(data) > 0 && data[len(data)-1] != 0 {
		return nil, errors.New("the last key has no end")
	}
	for pair := range strings.FieldsFuncSeq(string(data), func(r rune) bool { return r == 0 }) {
		key, value, found := strings.Cut(pair, "=")
		if !found || key == "" || len(key) > maxKey { // not quoted, since it may be part of a proof
			return nil, errors.New("the text is not of the form key=value")
		}
		text = append(text, Pair{key, value})
	}
	return text, nil
}

// Add appends a pair.
func (t *Text) Add(key string, value any) { *t = append(*t, Pair{key, fmt.Sprint(value)}) }

// Get returns a key's first value, or "".
func (t *Text) Get(key string) string {
	if i := slices.IndexFunc(*t, func(p Pair) bool { return p.Key == key }); i >= 0 {
		return (*t)[i].Value
	}
	return ""
}

// Bytes returns the text as it travels.
func (t *Text) Bytes() (data []byte) {
	for _, p := range *t {
		data = append(data, p.Key+"="+p.Value+"\x00"...)
	}
	return data
}

// Offers reports whether a list of values holds one.
func Offers(list, value string) bool { return slices.Contains(strings.Split(list, ","), value) }

// Params is what a login has settled. Both ends work with one connection, error recovery level 0, data in
// order, and no unsolicited data but the immediate.
type Params struct {
	HeaderDigest, DataDigest bool
	ImmediateData            bool
	FirstBurst, MaxBurst     int
	// PeerSegment is the most data that the peer takes in one PDU.
	PeerSegment int
	// Extensions says that iSER was agreed.
	Extensions bool

	rdma, target bool
}

// NewParams returns the defaults, for the target or the initiator.
func NewParams(rdma, target bool) Params {
	return Params{ImmediateData: true, FirstBurst: 64 << 10, MaxBurst: 256 << 10, PeerSegment: LoginSegment, rdma: rdma, target: target}
}

// Fixed has the keys whose result is the same whatever the peer offers.
var Fixed = Text{
	{"InitialR2T", "Yes"}, {"MaxConnections", "1"}, {"MaxOutstandingR2T", "1"}, {"ErrorRecoveryLevel", "0"},
	{"DataPDUInOrder", "Yes"}, {"DataSequenceInOrder", "Yes"}, {"DefaultTime2Retain", "0"}, {"IFMarker", "No"}, {"OFMarker", "No"},
}

// Negotiate takes one of the peer's operational keys, and returns the result, or "" for a declaration.
// A result that the peer gives as its answer settles the same way.
func (p *Params) Negotiate(key, value string) (string, error) {
	if value == "Irrelevant" || value == "NotUnderstood" || value == "Reject" {
		return "", nil
	}
	var unused int
	switch key {
	case "HeaderDigest":
		return p.digest(&p.HeaderDigest, value), nil
	case "DataDigest":
		return p.digest(&p.DataDigest, value), nil
	case "ImmediateData":
		return both(&p.ImmediateData, true, key, value)
	case "RDMAExtensions":
		return both(&p.Extensions, p.rdma, key, value)
	case "FirstBurstLength":
		return least(&p.FirstBurst, min(MaxSegment, p.MaxBurst), key, value)
	case "MaxBurstLength":
		return least(&p.MaxBurst, MaxBurst, key, value)
	case "MaxRecvDataSegmentLength":
		if p.rdma {
			return "", nil
		}
		_, err := least(&p.PeerSegment, MaxBurst, key, value)
		return "", err
	case "TargetRecvDataSegmentLength", "InitiatorRecvDataSegmentLength":
		if !p.rdma {
			return "Irrelevant", nil
		} else if p.target == (key == "InitiatorRecvDataSegmentLength") {
			return least(&p.PeerSegment, LoginSegment, key, value)
		}
		return least(&unused, LoginSegment, key, value)
	case "DefaultTime2Wait":
		if seconds, err := parseNumber(value); err == nil && seconds <= 3600 {
			return strconv.Itoa(seconds), nil
		}
		return "Reject", nil
	case "iSERHelloRequired":
		if value == "Yes" {
			return "", errors.New("iSER's Hello exchange is not supported")
		}
		return "", nil
	case "InitiatorAlias", "TargetAlias", "TargetAddress", "TargetPortalGroupTag", "MaxOutstandingUnexpectedPDUs", "MaxAHSLength":
		return "", nil
	case "IFMarkInt", "OFMarkInt":
		return "Reject", nil
	}
	if result := Fixed.Get(key); result != "" {
		return result, nil
	}
	return "NotUnderstood", nil
}

// MaxImmediate returns the most data that an initiator may send with a command.
func (p *Params) MaxImmediate() int {
	if !p.ImmediateData {
		return 0
	} else if p.target {
		return p.FirstBurst
	}
	return min(p.FirstBurst, p.MaxBurst, p.PeerSegment)
}

func (p *Params) digest(on *bool, list string) string {
	for choice := range strings.SplitSeq(list, ",") {
		if *on = choice == "CRC32C" && !p.rdma; *on || choice == "None" {
			return choice
		}
	}
	return "Reject"
}

func both(result *bool, ours bool, key, value string) (string, error) {
	if value != "Yes" && value != "No" {
		return "", fmt.Errorf("%s is Yes or No, not %.32q", key, value)
	}
	if *result = ours && value == "Yes"; *result {
		return "Yes", nil
	}
	return "No", nil
}

func least(result *int, ours int, key, value string) (string, error) {
	theirs, err := parseNumber(value)
	if err != nil || theirs < 512 {
		return "", fmt.Errorf("%s is a length from 512 to 2^24-1, not %.32q", key, value)
	}
	*result = min(ours, theirs)
	return strconv.Itoa(*result), nil
}

func parseNumber(value string) (int, error) {
	base := 10
	if digits, ok := strings.CutPrefix(strings.ToLower(value), "0x"); ok {
		base, value = 16, digits
	}
	n, err := strconv.ParseUint(value, base, 24)
	return int(n), err
}
