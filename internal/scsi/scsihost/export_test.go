package scsihost

import (
	"context"

	"github.com/millrace-storage/millrace/internal/scsi"
)

// Exec runs any command, with data in either direction, and returns how much of that moved.
func (c *Conn) Exec(ctx context.Context, cdb scsi.CDB, data []byte, outbound bool) (scsi.Result, int, error) {
	c.Endpoint.Vector.Call(func() {
		if command := c.command(Depth); c.cause == nil {
			command.CDB, command.Data, command.Outbound = cdb, data, outbound
			c.start(command)
		}
	})
	reply, err := c.Endpoint.Await(ctx, c.replies)
	return reply.result, reply.moved, err
}
