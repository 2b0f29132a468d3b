package scsihost

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/scsi"
)

const (
	maxBlockSize = 64 << 10
	// maxUnmap and maxWriteSame keep one command short enough to finish within a timeout.
	maxUnmap     = 1 << 30
	maxWriteSame = 256 << 20
	maxAttempts  = 16
	pageRoom     = 255
)

// disk is what a logical unit says of itself.
type disk struct {
	info        initiator.Info
	blockShift  int
	fua         bool
	unmapsZeros bool
}

// ask is exec for a command that is sent again after a unit attention.
func (c *Conn) ask(ctx context.Context, cdb scsi.CDB, room int) (data []byte, err error) {
	for range maxAttempts {
		data, err = c.exec(ctx, cdb, room)
		result, answered := errors.AsType[scsi.Result](err)
		if !answered {
			return data, err
		} else if !wasNotRun(result) {
			return nil, errorOf(result)
		}
	}
	return nil, err
}

// askOptional returns nothing for a command that the target refuses.
func (c *Conn) askOptional(ctx context.Context, cdb scsi.CDB, room int) ([]byte, error) {
	data, err := c.ask(ctx, cdb, room)
	if result, answered := errors.AsType[scsi.Result](err); answered && (result.Class() == scsi.IllegalRequest || result == scsi.ReservationConflict) {
		return nil, nil
	}
	return data, err
}

// answers is the raw replies that describe a disk.
type answers struct {
	inquiry, capacity, mode []byte
	pages                   map[uint8][]byte
}

func (c *Conn) probe(ctx context.Context) (disk, error) {
	a := answers{pages: map[uint8][]byte{}}
	var err error
	if a.inquiry, err = c.ask(ctx, scsi.CDB{scsi.OpInquiry, 4: 36}, 36); err != nil {
		return disk{}, err
	}
	if len(a.inquiry) == 0 || a.inquiry[0] != 0 {
		return disk{}, fmt.Errorf("%w: the target has no disk at LUN %d", initiator.ErrNotFound, c.LUN.Index())
	}
	for _, code := range []uint8{scsi.PageSupported, scsi.PageSerial, scsi.PageIdentifiers, scsi.PageBlockLimits, scsi.PageProvisioning} {
		if code == scsi.PageSupported || slices.Contains(body(a.pages[scsi.PageSupported]), code) {
			if a.pages[code], err = c.askOptional(ctx, scsi.CDB{scsi.OpInquiry, 1, code, 0, pageRoom}, pageRoom); err != nil {
				return disk{}, err
			}
		}
	}
	if a.capacity, err = c.ask(ctx, scsi.Block16(scsi.OpServiceIn16, scsi.ActionReadCapacity, 0, 32), 32); err != nil {
		return disk{}, err
	}
	if a.mode, err = c.askOptional(ctx, scsi.CDB{scsi.OpModeSense6, 0x08, 0x3f, 0, pageRoom}, pageRoom); err != nil {
		return disk{}, err
	}
	return a.describe()
}

// body returns a vital product data page without its header.
func body(page []byte) []byte {
	if len(page) < 4 {
		return nil
	}
	return page[4:min(len(page), 4+int(be.Uint16(page[2:])))]
}

func padded(data []byte, size int) []byte { return append(slices.Clone(data), make([]byte, size)...) }

func text(field []byte) string { return strings.Trim(string(field), " \x00") }

func (a *answers) describe() (d disk, err error) {
	capacity, mode := padded(a.capacity, 32), padded(a.mode, 4)
	limits, provisioning := padded(a.pages[scsi.PageBlockLimits], 64), padded(a.pages[scsi.PageProvisioning], 8)
	last, size := be.Uint64(capacity), be.Uint32(capacity[8:])
	d.blockShift = bits.TrailingZeros32(size)
	if size < 512 || size > maxBlockSize || bits.OnesCount32(size) != 1 || last>>(62-d.blockShift) != 0 {
		return d, fmt.Errorf("cannot use a disk whose last block is %d, of %d bytes", last, size)
	}
	bytesOf := func(blocks uint64, most int64) int64 {
		return int64(min(blocks, uint64(most)>>d.blockShift)) << d.blockShift
	}
	identifiers := a.pages[scsi.PageIdentifiers]
	d.fua = mode[2]&scsi.ModeFUA != 0
	d.info = initiator.Info{
		ID:    hex.EncodeToString(scsi.Designator(identifiers[:min(len(identifiers), 4+len(body(identifiers)))])),
		Model: text(padded(a.inquiry, 32)[16:32]), Serial: text(body(a.pages[scsi.PageSerial])),
		Size: int64(last+1) << d.blockShift, BlockSize: int(size), PhysicalBlockSize: int(size) << (capacity[13] & 0xf),
		ReadOnly:           mode[2]&scsi.ModeWriteProtected != 0,
		MaxTransfer:        int(bytesOf(uint64(cmp.Or(be.Uint32(limits[8:]), 1<<31)), engine.MaxBuffer)),
		MaxCompareAndWrite: int(bytesOf(uint64(limits[5]), engine.MaxBuffer/2)),
		MaxWriteZeroes:     bytesOf(be.Uint64(limits[36:]), maxWriteSame),
	}
	if thin := capacity[14]; thin&scsi.CapacityThin != 0 {
		d.unmapsZeros = thin&scsi.CapacityReadsZeros != 0 && provisioning[5]&scsi.ProvisioningWriteSame16 != 0
		if provisioning[5]&scsi.ProvisioningUnmap != 0 {
			d.info.MaxDiscard = bytesOf(uint64(be.Uint32(limits[20:])), maxUnmap)
		}
	}
	return d, nil
}

// firstDisk returns the lowest LUN that is a disk: some targets keep a controller at LUN 0.
func (c *Conn) firstDisk(ctx context.Context) (scsi.LUN, error) {
	const room = 2048
	list, err := c.ask(ctx, scsi.CDB{scsi.OpReportLUNs, 8: room >> 8}, room)
	if err != nil {
		return 0, err
	}
	var luns []scsi.LUN
	for at := 8; at+8 <= len(list) && at < 8+int(be.Uint32(list)); at += 8 {
		luns = append(luns, scsi.LUN(be.Uint64(list[at:])))
	}
	slices.Sort(luns)
	for _, lun := range luns {
		c.Endpoint.Vector.Call(func() { c.LUN = lun })
		if page, err := c.ask(ctx, scsi.CDB{scsi.OpInquiry, 4: 36}, 36); err != nil || len(page) > 0 && page[0] == 0 {
			return lun, err
		}
	}
	return 0, fmt.Errorf("%w: the target has no disk", initiator.ErrNotFound)
}
