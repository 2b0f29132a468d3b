package engine

import "github.com/millrace-storage/millrace/internal/access"

// Expel ends the accepted connections whose peers admit now refuses, and waits until they are gone. It
// calls admit on the loops.
func (e *Engine) Expel(admit func(access.Peer) error) {
	var expelled []*Endpoint
	for _, v := range e.vectors {
		v.Call(func() {
			for endpoint := range v.endpoints {
				if endpoint.placement.Vector == nil {
					continue
				}
				if err := admit(endpoint.Peer); err != nil {
					endpoint.Close(err)
					expelled = append(expelled, endpoint)
				}
			}
		})
	}
	for _, endpoint := range expelled {
		<-endpoint.Gone()
	}
}
