package millrace

import (
	"errors"
	"fmt"

	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
)

func checkNVMeKeys(s Secrets) error {
	for _, key := range []struct{ name, text string }{{"nvme_host_key", s.NVMeHostKey}, {"nvme_controller_key", s.NVMeControllerKey}} {
		parsed, err := dhchap.ParseKey(key.text)
		if err == nil && parsed == nil && key.text != "" {
			err = errors.New("it is blank")
		}
		if err != nil {
			return blame(fmt.Errorf("%s is not a key: %w", key.name, err), "secrets", key.name)
		}
	}
	if s.NVMeControllerKey != "" && s.NVMeHostKey == "" {
		return blame(errors.New("nvme_controller_key needs nvme_host_key too"), "secrets", "nvme_controller_key")
	}
	return nil
}
