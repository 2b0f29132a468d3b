package nvmehost

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/millrace-storage/millrace/internal/initiator"
	"github.com/millrace-storage/millrace/internal/nvme"
	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
)

// A key is in the file that a URL option names, or else in an environment variable. It is never in the
// URL, which other users can see.
const (
	hostKeyOption, hostKeyVariable             = "host_key_file", "MILLRACE_NVME_HOST_KEY"
	controllerKeyOption, controllerKeyVariable = "controller_key_file", "MILLRACE_NVME_CONTROLLER_KEY"
)

var errNoHostKey = errors.New("set " + hostKeyVariable + ", or add ?" + hostKeyOption + "=PATH")

func (d *driver) loadKeys() (err error) {
	if d.hostKey, err = d.loadKey(hostKeyOption, hostKeyVariable); err != nil {
		return err
	}
	if d.controllerKey, err = d.loadKey(controllerKeyOption, controllerKeyVariable); err != nil {
		return err
	}
	if d.hostKey == nil && d.controllerKey != nil {
		return fmt.Errorf("a controller key needs a host key too: %w", errNoHostKey)
	}
	return nil
}

func (d *driver) loadKey(option, variable string) (key *dhchap.Key, err error) {
	source := variable
	if d.Options.Has(option) {
		source = "the file that " + option + " names"
		key, err = d.readKey(option)
	} else {
		key, err = dhchap.ParseKey(os.Getenv(variable))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use the key in %s: %w", source, err)
	}
	return key, nil
}

func (d *driver) readKey(option string) (*dhchap.Key, error) {
	text, err := d.ReadSecrets(option)
	if err != nil {
		return nil, err
	}
	key, err := dhchap.ParseKey(string(text))
	if key == nil && err == nil {
		err = errors.New("it is empty")
	}
	return key, err
}

// authenticate does what the result of a queue's Connect asks for.
func (c *controller) authenticate(ctx context.Context, q *queue, result uint64) error {
	switch asked := result&nvme.ConnectAuthenticate != 0; {
	case result&nvme.ConnectSecureChannel != 0:
		return fmt.Errorf("%w: the server demands TLS, which is not supported", initiator.ErrDenied)
	case !asked && c.controllerKey != nil && c.admin == nil && c.subsystem != nvme.DiscoveryNQN:
		// Otherwise an impostor would only have to keep quiet. Some servers ask on the admin queue alone.
		return fmt.Errorf("%w: a controller key is set, but the server does not authenticate", initiator.ErrDenied)
	case !asked:
		return nil
	case c.hostKey == nil:
		return fmt.Errorf("%w: the server demands authentication: %w", initiator.ErrDenied, errNoHostKey)
	}
	err := dhchap.Authenticate(authChannel{ctx, q}, dhchap.Parties{
		HostNQN: c.hostNQN, SubsystemNQN: c.subsystem, HostKey: c.hostKey, ControllerKey: c.controllerKey,
	})
	if _, refused := errors.AsType[dhchap.Failure](err); refused {
		return fmt.Errorf("%w: %w", initiator.ErrDenied, err)
	} else if err != nil { // Linux's target may hang up before it has said why
		return fmt.Errorf("authentication broke off, as it may after a wrong key: %w", err)
	}
	return nil
}

type authChannel struct {
	ctx   context.Context
	queue *queue
}

func (a authChannel) Send(message []byte) error { return a.transfer(nvme.FabricsAuthSend, message) }

func (a authChannel) Receive() ([]byte, error) {
	message := make([]byte, dhchap.MaxMessage)
	return message, a.transfer(nvme.FabricsAuthReceive, message)
}

func (a authChannel) transfer(fabricsType uint32, data []byte) error {
	command := nvme.NewCommand(nvme.OpFabrics, fabricsType)
	command.SetDword(10, dhchap.Selector)
	command.SetDword(11, uint32(len(data)))
	_, err := a.queue.exec(a.ctx, command, data)
	return err
}
