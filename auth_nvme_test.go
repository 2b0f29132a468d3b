package millrace_test

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func nvmeKey(seed uint64) string {
	secret := testbed.Bytes(seed, 32)
	return "DHHC-1:01:" + base64.StdEncoding.EncodeToString(binary.LittleEndian.AppendUint32(secret, crc32.ChecksumIEEE(secret))) + ":"
}

var nvmeSecrets = millrace.Secrets{NVMeHostKey: nvmeKey(1), NVMeControllerKey: nvmeKey(2)}

func keyedVolume(secrets millrace.Secrets) millrace.Volume {
	return millrace.Volume{Name: "disk", Source: "mem:4M", Secrets: secrets}
}

func serveKeyed(t *testing.T, secrets millrace.Secrets) *millrace.Server {
	return testbed.Serve(t, millrace.Config{Volumes: []millrace.Volume{keyedVolume(secrets)}})
}

// keyFiles returns the URL options that name files with these keys. An empty key is left out.
func keyFiles(t *testing.T, host, controller string) string {
	options := url.Values{"nr_io_queues": {"2"}}
	for option, key := range map[string]string{"host_key_file": host, "controller_key_file": controller} {
		if path := filepath.Join(t.TempDir(), "key"); key != "" {
			testbed.Must(t, os.WriteFile(path, []byte(key+"\n"), 0o600))
			options.Set(option, path)
		}
	}
	return "?" + options.Encode()
}

func mustWriteAndRead(t *testing.T, device *millrace.Device) {
	t.Helper()
	data := testbed.Bytes(3, 64<<10)
	mustWrite(t, device, data, 0)
	mustHold(t, device, data, 0)
}

func TestNVMeKeysDecideWhoGetsIn(t *testing.T) {
	host, controller, wrong := nvmeKey(1), nvmeKey(2), nvmeKey(3)
	mutual, oneWay, open := serveKeyed(t, nvmeSecrets), serveKeyed(t, millrace.Secrets{NVMeHostKey: host}), serveKeyed(t, millrace.Secrets{})
	for _, scheme := range []string{"nvme+tcp", "nvme+rdma"} {
		for _, c := range []struct {
			server                    *millrace.Server
			host, controller, refusal string
		}{
			{mutual, host, controller, ""}, {mutual, host, "", ""}, {oneWay, host, "", ""}, {open, host, "", ""},
			{mutual, "", "", "MILLRACE_NVME_HOST_KEY"}, {mutual, wrong, controller, "refused this host"}, {mutual, controller, "", "refused this host"},
			{mutual, host, wrong, "did not prove itself"}, {oneWay, host, controller, "refused this host"}, {open, host, controller, "does not authenticate"},
		} {
			address := c.server.URL(scheme, "disk") + keyFiles(t, c.host, c.controller)
			if c.refusal == "" {
				mustWriteAndRead(t, testbed.Open(t, address))
			} else if _, err := millrace.Open(t.Context(), address); !errors.Is(err, millrace.ErrDenied) || !strings.Contains(err.Error(), c.refusal) {
				t.Errorf("%s: got %v, want %q", scheme, err, c.refusal)
			}
		}
	}
	for _, endpoint := range mutual.Endpoints() {
		if strings.Contains(endpoint.Connect, "DHHC") {
			t.Errorf("the server prints %s", endpoint.Connect)
		}
		if strings.HasPrefix(endpoint.Scheme, "nvme") {
			continue
		}
		if _, err := millrace.Open(t.Context(), endpoint.URL); err == nil {
			t.Errorf("%s got in without a key", endpoint.Scheme)
		}
	}
}

func TestNVMeKeyFromTheEnvironmentSurvivesAReconnect(t *testing.T) {
	t.Setenv("MILLRACE_NVME_HOST_KEY", nvmeSecrets.NVMeHostKey)
	t.Setenv("MILLRACE_NVME_CONTROLLER_KEY", nvmeSecrets.NVMeControllerKey)
	relay := testbed.NewRelay(t, serveKeyed(t, nvmeSecrets).URL("nvme+rdma", "disk"))
	device := testbed.Open(t, relay.URL)
	relay.Cut()
	mustWriteAndRead(t, device)
}

func TestANewNVMeKeyDisconnectsNobody(t *testing.T) {
	for _, scheme := range []string{"nvme+tcp", "nvme+rdma"} {
		config := millrace.Config{
			Volumes: []millrace.Volume{keyedVolume(nvmeSecrets)},
			Name:    "test", StateDir: t.TempDir(), Ports: testbed.FreePorts(), Engine: millrace.Engine{Vectors: 2},
		}
		server := testbed.Serve(t, config)
		address := server.URL(scheme, "disk")
		device := testbed.Open(t, address+keyFiles(t, nvmeKey(1), ""))
		config.Volumes = []millrace.Volume{keyedVolume(millrace.Secrets{NVMeHostKey: nvmeKey(4)})}
		_, err := server.Reload(t.Context(), config)
		testbed.Must(t, err)
		mustWriteAndRead(t, device)
		mustWriteAndRead(t, testbed.Open(t, address+keyFiles(t, nvmeKey(4), "")))
		if _, err := millrace.Open(t.Context(), address+keyFiles(t, nvmeKey(1), "")); !errors.Is(err, millrace.ErrDenied) {
			t.Fatalf("the old key got %v", err)
		}
	}
}

func TestBadNVMeKeysAreNamedButNotShown(t *testing.T) {
	damaged := strings.Replace(nvmeKey(1), ":01:", ":01:AAAA", 1)
	check := func(err error, cause string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), nvmeKey(1)[12:20]) {
			t.Errorf("got %v, want %q and no key", err, cause)
		}
	}
	server := serveKeyed(t, nvmeSecrets)
	check(server.Add(t.Context(), keyedVolume(millrace.Secrets{NVMeHostKey: damaged})), "cannot use nvme_host_key")
	check(server.Add(t.Context(), keyedVolume(millrace.Secrets{NVMeControllerKey: nvmeKey(1)})), "needs nvme_host_key")
	for options, cause := range map[string]string{
		keyFiles(t, damaged, ""): "host_key_file", keyFiles(t, " ", ""): "empty", keyFiles(t, "", nvmeKey(1)): "needs a host key",
		"?host_key_file=" + url.QueryEscape(nvmeKey(1)): "no such file", "?dhchap_secret=" + url.QueryEscape(nvmeKey(1)): "unknown URL option",
	} {
		_, err := millrace.Open(context.Background(), server.URL("nvme+tcp", "disk")+options)
		check(err, cause)
	}
}

// bareQueue is an NVMe/TCP queue that sends whatever it is told to, one command at a time.
type bareQueue struct {
	t *testing.T
	net.Conn
}

const bareHost, bareSubsystem = "nqn.2027-01.example:bare", "nqn.2027-01.local.millrace:test:disk"

// connectBare also returns the controller's id.
func connectBare(t *testing.T, server *millrace.Server, controller, id uint16, keepAliveMs uint32) (bareQueue, uint16) {
	u, err := url.Parse(server.URL("nvme+tcp", "disk"))
	testbed.Must(t, err)
	conn, err := net.Dial("tcp", u.Host)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	testbed.Must(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
	q := bareQueue{t, conn}
	q.writePDU(0, make([]byte, 120), nil)
	q.readPDU()
	data, command := nvme.ConnectData{Controller: controller}, nvme.NewCommand(nvme.OpFabrics, nvme.FabricsConnect)
	copy(data.Host[:], bareHost)
	copy(data.Subsystem[:], bareSubsystem)
	command.SetDword(10, uint32(id)<<16)
	command.SetDword(11, nvme.AdminQueueSize-1)
	command.SetDword(12, keepAliveMs)
	completion, _ := q.exec(command, nvme.Marshal(&data), 0)
	if completion.Status != nvme.Success || completion.Result&nvme.ConnectAuthenticate == 0 {
		t.Fatalf("Connect gave %+v", completion)
	}
	return q, uint16(completion.Result)
}

func (q bareQueue) writePDU(kind byte, header, data []byte) {
	common := []byte{kind, 0, byte(8 + len(header)), 0}
	if len(data) > 0 {
		common[3] = common[2]
	}
	_, err := q.Write(slices.Concat(binary.LittleEndian.AppendUint32(common, uint32(8+len(header)+len(data))), header, data))
	testbed.Must(q.t, err)
}

func (q bareQueue) readPDU() []byte {
	pdu := make([]byte, 8)
	_, err := io.ReadFull(q, pdu)
	testbed.Must(q.t, err)
	pdu = append(pdu, make([]byte, binary.LittleEndian.Uint32(pdu[4:])-8)...)
	_, err = io.ReadFull(q, pdu[8:])
	testbed.Must(q.t, err)
	return pdu
}

func (q bareQueue) exec(command nvme.Command, send []byte, receive uint32) (_ nvme.Completion, data []byte) {
	const capsule, response = 4, 5
	if command.SetSGL(nvme.SGL{Type: nvme.SGLTransport, Length: receive}); send != nil {
		command.SetSGL(nvme.SGL{Type: nvme.SGLInCapsule, Length: uint32(len(send))})
	}
	q.writePDU(capsule, command[:], send)
	for {
		pdu := q.readPDU()
		if pdu[0] == response {
			return nvme.DecodeCompletion(pdu[8:]), data
		}
		data = append(data, pdu[pdu[3]:]...)
	}
}

func (q bareQueue) authExec(fabricsType uint32, send []byte, receive uint32) ([]byte, error) {
	command := nvme.NewCommand(nvme.OpFabrics, fabricsType)
	command.SetDword(10, dhchap.Selector)
	command.SetDword(11, uint32(len(send))+receive)
	completion, data := q.exec(command, send, receive)
	if completion.Status != nvme.Success {
		return nil, completion.Status.Code()
	}
	return data, nil
}

func (q bareQueue) Send(message []byte) error {
	_, err := q.authExec(nvme.FabricsAuthSend, message, 0)
	return err
}

func (q bareQueue) Receive() ([]byte, error) {
	return q.authExec(nvme.FabricsAuthReceive, nil, dhchap.MaxMessage)
}

func (q bareQueue) authenticate(text string) error {
	key, err := dhchap.ParseKey(text)
	testbed.Must(q.t, err)
	return dhchap.Authenticate(q, dhchap.Parties{HostNQN: bareHost, SubsystemNQN: bareSubsystem, HostKey: key})
}

func (q bareQueue) mustRead() {
	q.t.Helper()
	if completion, data := q.exec(nvme.NewCommand(nvme.OpRead, 1), nil, 512); completion.Status != nvme.Success || len(data) != 512 {
		q.t.Fatalf("a read gave %+v", completion)
	}
}

// mustBeLocked tries every opcode and every fabrics command.
func (q bareQueue) mustBeLocked() {
	q.t.Helper()
	for n := range uint32(256) {
		for _, command := range []nvme.Command{nvme.NewCommand(uint8(n), 1), nvme.NewCommand(nvme.OpFabrics, n)} {
			if command.Opcode() == nvme.OpFabrics && slices.Contains([]uint8{nvme.FabricsConnect, nvme.FabricsAuthSend, nvme.FabricsAuthReceive}, command.FabricsType()) {
				continue
			}
			if completion, data := q.exec(command, nil, 512); completion.Status.Code() != nvme.AuthRequired || data != nil {
				q.t.Fatalf("%x gave %+v", command[:8], completion)
			}
		}
	}
}

func (q bareQueue) mustEnd() {
	q.t.Helper()
	if _, err := q.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		q.t.Fatalf("the connection stayed (%v)", err)
	}
}

func TestAnUnauthenticatedNVMeQueueCanDoNothing(t *testing.T) {
	t.Parallel() // it waits for the login timeout
	server := serveKeyed(t, nvmeSecrets)
	idleAdmin, _ := connectBare(t, server, nvme.AnyController, 0, 0)
	idleAdmin.mustBeLocked()

	admin, controller := connectBare(t, server, nvme.AnyController, 0, 0)
	testbed.Must(t, admin.authenticate(nvmeKey(1)))
	enable := nvme.NewCommand(nvme.OpFabrics, nvme.FabricsPropertySet)
	enable.SetDword(11, nvme.PropertyConfiguration)
	enable.SetDword(12, nvme.ConfigEnable|nvme.ConfigEntrySizes)
	admin.exec(enable, nil, 0)

	// Others ask for the same queue of the same controller, before its host does.
	idle, _ := connectBare(t, server, controller, 1, 0)
	idle.mustBeLocked()
	guesser, _ := connectBare(t, server, controller, 1, 0)
	owner, _ := connectBare(t, server, controller, 1, 0)
	testbed.Must(t, owner.authenticate(nvmeKey(1)))
	established := time.Now()
	owner.mustRead()

	if err := guesser.authenticate(nvmeKey(3)); !errors.Is(err, dhchap.WrongKey) {
		t.Fatalf("a wrong key got %v", err)
	}
	if err := guesser.authenticate(nvmeKey(1)); !errors.Is(err, nvme.SequenceError) {
		t.Fatalf("a second try got %v", err)
	}
	for _, q := range []bareQueue{guesser, idle, idleAdmin} {
		q.mustEnd()
	}
	time.Sleep(time.Until(established.Add(engine.HandshakeTimeout)))
	owner.mustRead()
	twin, _ := connectBare(t, server, controller, 1, 0)
	if err := twin.authenticate(nvmeKey(1)); !errors.Is(err, nvme.SequenceError) {
		t.Fatalf("the queue was taken twice (%v)", err)
	}

	testbed.Must(t, owner.authenticate(nvmeKey(1)))
	owner.mustRead()
	if err := owner.authenticate(nvmeKey(3)); !errors.Is(err, dhchap.WrongKey) {
		t.Fatalf("a wrong key got %v the third time", err)
	}
	if completion, _ := owner.exec(nvme.NewCommand(nvme.OpRead, 1), nil, 512); completion.Status.Code() != nvme.AuthRequired {
		t.Fatalf("then a read gave %+v", completion)
	}
}

func TestAnNVMeQueueNeedsKeepAlivesOnlyOnceItHasAuthenticated(t *testing.T) {
	t.Parallel()
	admin, _ := connectBare(t, serveKeyed(t, nvmeSecrets), nvme.AnyController, 0, 1)
	time.Sleep(2 * time.Second) // beyond the server's grace
	testbed.Must(t, admin.authenticate(nvmeKey(1)))
	admin.mustEnd()
}
