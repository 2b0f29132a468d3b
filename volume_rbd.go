package millrace

import (
	"errors"

	"github.com/millrace-storage/millrace/internal/optin"
)

func init() {
	sources["rbd"] = func(name string, v *Volume) (storage, error) {
		if optin.OpenRBD == nil {
			return nil, errors.New(`this program was built without Ceph: import _ "github.com/millrace-storage/millrace/volume/rbd"`)
		}
		return optin.OpenRBD(name, v.ReadOnly)
	}
}
