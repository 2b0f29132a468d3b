package scsitarget

import (
	"encoding/hex"

	"github.com/millrace-storage/millrace/internal/reservation"
	"github.com/millrace-storage/millrace/internal/scsi"
)

// access says who may run a command under a reservation (SPC-4 section 5.13.1, SBC-3 section 4.17).
type access uint8

const (
	anyLUN     access = iota // also without a logical unit, and without reporting a unit attention
	anyHost                  // no reservation excludes it, or it has rules of its own
	unreserved               // only another host's RESERVE(6) excludes it
	reader
	writer
)

func (a access) grantedBy(state *reservation.State, host reservation.Host) bool {
	return a == unreserved && state.Legacy == "" || state.Allows(host, a == writer)
}

const noAction = -1

// command is one supported operation code, or one of its service actions.
type command struct {
	opcode   uint8
	action   int
	usage    string // in hex, the bits that count in the CDB's bytes between the first and the last
	access   access
	outbound bool // it takes data from the host
	// prepare, which may be nil, checks the CDB and says what data and buffer the command needs.
	prepare func(*Task) scsi.Result
	execute func(*Task)
}

var (
	commands []command
	byOpcode [256][]*command
)

func init() {
	const (
		in, out = false, true
		range10 = "ffffffff00ffff"
		range12 = "ffffffffffffffff00"
		range16 = "ffffffffffffffffffffffff00"
		length  = "0000000000ffff"
	)
	run := (*Task).submitPrepared
	commands = []command{
		{scsi.OpTestUnitReady, noAction, "00000000", unreserved, in, nil, (*Task).succeed},
		{scsi.OpRequestSense, noAction, "010000ff", anyLUN, in, nil, (*Task).requestSense},
		{scsi.OpInquiry, noAction, "01ffffff", anyLUN, in, nil, (*Task).inquiry},
		{scsi.OpReportLUNs, noAction, "00ff000000ffffffff00", anyLUN, in, nil, (*Task).reportLUNs},
		{scsi.OpModeSense6, noAction, "08ffffff", reader, in, nil, (*Task).modeSense},
		{scsi.OpModeSense10, noAction, "18ffff000000ffff", reader, in, nil, (*Task).modeSense},
		{scsi.OpModeSelect6, noAction, "110000ff", writer, out, (*Task).prepareParameters, (*Task).modeSelect},
		{scsi.OpModeSelect10, noAction, "11" + length, writer, out, (*Task).prepareParameters, (*Task).modeSelect},
		{scsi.OpStartStopUnit, noAction, "01000ff7", unreserved, in, nil, (*Task).startStop},
		{scsi.OpPreventAllow, noAction, "00000003", unreserved, in, nil, (*Task).succeed},
		{scsi.OpReadCapacity10, noAction, "0000000000000000", anyHost, in, nil, (*Task).readCapacity10},
		{scsi.OpServiceIn16, scsi.ActionReadCapacity, "000000000000000000ffffffff00", anyHost, in, nil, (*Task).readCapacity16},
		{scsi.OpServiceIn16, scsi.ActionLBAStatus, "00" + range16, reader, in, nil, (*Task).lbaStatus},
		{scsi.OpReadDefectData10, noAction, "001f00000000ffff", reader, in, nil, (*Task).readDefects},
		{scsi.OpReadDefectData12, noAction, "1f00000000ffffffff00", reader, in, nil, (*Task).readDefects},
		{scsi.OpMaintenanceIn, 0x0c, "0087ffffffffffffff00", reader, in, nil, (*Task).reportOpcodes},
		{scsi.OpMaintenanceIn, 0x0d, "0000000000ffffffff00", reader, in, nil, (*Task).reportFunctions},

		{scsi.OpRead6, noAction, "1fffffff", reader, in, (*Task).prepareRead, run},
		{scsi.OpRead10, noAction, "f8" + range10, reader, in, (*Task).prepareRead, run},
		{scsi.OpRead12, noAction, "f8" + range12, reader, in, (*Task).prepareRead, run},
		{scsi.OpRead16, noAction, "f8" + range16, reader, in, (*Task).prepareRead, run},
		{scsi.OpWrite6, noAction, "1fffffff", writer, out, (*Task).prepareWrite, run},
		{scsi.OpWrite10, noAction, "f8" + range10, writer, out, (*Task).prepareWrite, run},
		{scsi.OpWrite12, noAction, "f8" + range12, writer, out, (*Task).prepareWrite, run},
		{scsi.OpWrite16, noAction, "f8" + range16, writer, out, (*Task).prepareWrite, run},
		{scsi.OpVerify10, noAction, "f6" + range10, reader, out, (*Task).prepareVerify, run},
		{scsi.OpVerify12, noAction, "f6" + range12, reader, out, (*Task).prepareVerify, run},
		{scsi.OpVerify16, noAction, "f6" + range16, reader, out, (*Task).prepareVerify, run},
		{scsi.OpWriteVerify10, noAction, "f2" + range10, writer, out, (*Task).prepareWrite, (*Task).writeAndVerify},
		{scsi.OpWriteVerify12, noAction, "f2" + range12, writer, out, (*Task).prepareWrite, (*Task).writeAndVerify},
		{scsi.OpWriteVerify16, noAction, "f2" + range16, writer, out, (*Task).prepareWrite, (*Task).writeAndVerify},
		{scsi.OpOrWrite16, noAction, "f8" + range16, writer, out, (*Task).prepareWrite, (*Task).orWrite},
		{scsi.OpCompareAndWrite, noAction, "f8ffffffffffffffff000000ff00", writer, out, (*Task).prepareCompareAndWrite, (*Task).compareAndWrite},
		{scsi.OpPrefetch10, noAction, "02" + range10, reader, in, (*Task).checkRange, (*Task).succeed},
		{scsi.OpPrefetch16, noAction, "02" + range16, reader, in, (*Task).checkRange, (*Task).succeed},
		{scsi.OpSynchronizeCache10, noAction, "02" + range10, writer, in, (*Task).checkRange, (*Task).flush},
		{scsi.OpSynchronizeCache16, noAction, "02" + range16, writer, in, (*Task).checkRange, (*Task).flush},
		{scsi.OpWriteSame10, noAction, "f8" + range10, writer, out, (*Task).prepareWriteSame, (*Task).writeSame},
		{scsi.OpWriteSame16, noAction, "f9" + range16, writer, out, (*Task).prepareWriteSame, (*Task).writeSame},
		{scsi.OpUnmap, noAction, "01" + length, writer, out, (*Task).prepareParameters, (*Task).unmap},

		{scsi.OpExtendedCopy, 0, "000000000000000000ffffffff00", writer, out, (*Task).prepareParameters, (*Task).extendedCopy},
		{scsi.OpReceiveCopyResults, 0, "00ff00000000000000ffffffff00", writer, in, nil, (*Task).reportCopyStatus},
		{scsi.OpReceiveCopyResults, 3, "000000000000000000ffffffff00", writer, in, nil, (*Task).reportCopyLimits},
		{scsi.OpReserve6, noAction, "00000000", anyHost, in, nil, (*Task).reserve6},
		{scsi.OpRelease6, noAction, "00000000", anyHost, in, nil, (*Task).reserve6},
	}
	for action := range persistentReports {
		commands = append(commands, command{scsi.OpPersistentIn, action, "00" + length, anyHost, in, nil, (*Task).persistentIn})
	}
	for action := range persistentActions {
		commands = append(commands, command{scsi.OpPersistentOut, action, "00ff0000ffffffff", anyHost, out, (*Task).preparePersistentOut, (*Task).persistentOut})
	}
	for i := range commands {
		c := &commands[i]
		byOpcode[c.opcode] = append(byOpcode[c.opcode], c)
	}
}

// offers leaves out reservations where other gateways would not honour them.
func (t *Task) offers(opcode uint8) bool {
	switch opcode {
	case scsi.OpReserve6, scsi.OpRelease6, scsi.OpPersistentIn, scsi.OpPersistentOut:
		return t.disk == nil || t.disk.Shared == nil
	}
	return byOpcode[opcode] != nil
}

// lookup returns a command, or why there is none.
func (t *Task) lookup(opcode uint8, action uint16) (*command, scsi.Result) {
	if !t.offers(opcode) {
		return nil, scsi.InvalidOpcode
	}
	for _, c := range byOpcode[opcode] {
		if c.action == noAction || c.action == int(action) {
			return c, scsi.Good
		}
	}
	return nil, scsi.InvalidField
}

// maxParameters bounds a parameter list.
const maxParameters = 64 << 10

func (t *Task) prepareParameters() scsi.Result {
	if t.CDB.Length() > maxParameters {
		return scsi.ParameterListLength
	}
	return t.need(int64(t.CDB.Length()))
}

// usageData returns the command as REPORT SUPPORTED OPERATION CODES shows it.
func (c *command) usageData() []byte {
	usage, _ := hex.AppendDecode([]byte{c.opcode}, []byte(c.usage)) // the table is well-formed
	usage[1] |= uint8(max(c.action, 0))
	return append(usage, 0)
}

func (t *Task) reportOpcodes() {
	var timeouts []byte
	var hasTimeouts uint8
	if t.CDB[2]&0x80 != 0 {
		timeouts, hasTimeouts = []byte{1: 10, 11: 0}, 1 // none are specified
	}
	page := make([]byte, 4)
	options, family := t.CDB[2]&7, byOpcode[t.CDB[3]]
	switch c, _ := t.lookup(t.CDB[3], be.Uint16(t.CDB[4:])); {
	case options == 0:
		for _, c := range commands {
			if !t.offers(c.opcode) {
				continue
			}
			flags := hasTimeouts << 1
			if c.action != noAction {
				flags |= 1
			}
			page = append(page, c.opcode, 0, 0, uint8(max(c.action, 0)), 0, flags, 0, uint8(len(c.usageData())))
			page = append(page, timeouts...)
		}
		be.PutUint32(page, uint32(len(page)-4))
	case options > 3 || options < 3 && family != nil && (family[0].action == noAction) != (options == 1):
		t.finish(scsi.InvalidField)
		return
	case c == nil:
		page[1] = 1 // not supported
	default:
		page[1], page[3] = hasTimeouts<<7|3, uint8(len(c.usageData()))
		page = append(append(page, c.usageData()...), timeouts...)
	}
	t.reply(page, t.CDB.Length())
}

// reportFunctions lists ABORT TASK, ABORT TASK SET, CLEAR TASK SET and LOGICAL UNIT RESET.
func (t *Task) reportFunctions() { t.reply([]byte{0xd8, 0, 0, 0}, t.CDB.Length()) }
