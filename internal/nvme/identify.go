package nvme

// Model is what a Millrace controller calls itself.
const Model = "Millrace"

// What Identify can return (CNS).
const (
	IdentifyNamespace   = 0
	IdentifyController  = 1
	IdentifyActive      = 2
	IdentifyDescriptors = 3
)

// Types of namespace identification descriptors.
const (
	DescriptorNGUID = 2
	DescriptorUUID  = 3
)

// Log pages.
const (
	LogErrors            = 0x01
	LogHealth            = 0x02
	LogFirmware          = 0x03
	LogChangedNamespaces = 0x04
	LogEffects           = 0x05
	LogDiscovery         = 0x70
	LogReservation       = 0x80
)

// Features.
const (
	FeatureArbitration            = 0x01
	FeaturePower                  = 0x02
	FeatureTemperature            = 0x04
	FeatureErrorRecovery          = 0x05
	FeatureWriteCache             = 0x06
	FeatureQueues                 = 0x07
	FeatureAtomicity              = 0x0a
	FeatureEvents                 = 0x0b
	FeatureKeepAlive              = 0x0f
	FeatureHostID                 = 0x81
	FeatureReservationMask        = 0x82
	FeatureReservationPersistence = 0x83
)

// Bits of the identify structures.
const (
	EventsNamespace = 1 << 8 // OAES, and FeatureEvents

	SupportsCompare      = 1 << 0 // ONCS
	SupportsDSM          = 1 << 2
	SupportsWriteZeroes  = 1 << 3
	SupportsSaveSelect   = 1 << 4
	SupportsReservations = 1 << 5

	SGLsKeyed  = 1 << 2 // SGLS
	SGLsOffset = 1 << 20

	NamespaceAtomics = 1 << 1 // NSFEAT
	NamespaceOptimal = 1 << 4
)

// Controller is the Identify Controller structure, with the specification's field names.
type Controller struct {
	_              [4]byte
	SN             [20]byte
	MN             [40]byte
	FR             [8]byte
	RAB            uint8
	_              [3]byte
	CMIC, MDTS     uint8
	CNTLID         uint16
	VER            uint32
	_              [8]byte
	OAES, CTRATT   uint32
	_              [11]byte
	CNTRLTYPE      uint8
	_              [146]byte
	ACL, AERL      uint8
	FRMW, LPA      uint8
	_              [58]byte
	KAS            uint16
	_              [190]byte
	SQES, CQES     uint8
	MAXCMD         uint16
	NN             uint32
	ONCS, FUSES    uint16
	_              uint8
	VWC            uint8
	AWUN, AWUPF    uint16
	_              [2]byte
	ACWU           uint16
	_              [2]byte
	SGLS           uint32
	_              [228]byte
	SUBNQN         [256]byte
	_              [768]byte
	IOCCSZ, IORCSZ uint32
	ICDOFF         uint16
	FCATT, MSDBD   uint8
	_              [2292]byte
}

// Namespace is the Identify Namespace structure.
type Namespace struct {
	NSZE, NCAP, NUSE             uint64
	NSFEAT, NLBAF, FLBAS         uint8
	_                            [3]byte
	NMIC, RESCAP                 uint8
	_                            uint8
	DLFEAT                       uint8
	NAWUN, NAWUPF, NACWU         uint16
	_                            [24]byte
	NPWG, NPWA, NPDG, NPDA, NOWS uint16
	_                            [25]byte
	NSATTR                       uint8
	_                            [4]byte
	NGUID                        [16]byte
	EUI64                        [8]byte
	LBAF                         [64]BlockFormat
	_                            [3712]byte
}

// BlockFormat is one LBA format.
type BlockFormat struct {
	MetadataSize uint16
	Shift        uint8
	_            uint8
}

// Format returns the block format in use.
func (n *Namespace) Format() BlockFormat { return n.LBAF[n.FLBAS&0x0f|n.FLBAS>>1&0x30] }

// AppendDescriptor adds a namespace identification descriptor.
func AppendDescriptor(list []byte, kind uint8, id []byte) []byte {
	return append(append(list, kind, uint8(len(id)), 0, 0), id...)
}

// FindDescriptor returns the identifier of a kind, or nil.
func FindDescriptor(list []byte, kind uint8) []byte {
	for len(list) >= 4 && list[0] != 0 && len(list) >= 4+int(list[1]) {
		id := list[4:][:list[1]]
		if list[0] == kind {
			return id
		}
		list = list[4+len(id):]
	}
	return nil
}
