package nfs

import "github.com/millrace-storage/millrace/internal/oncrpc"

// Claim is Millrace's own procedure, in the range of programs that anyone may define. It takes a Token, and
// ends the connection that claimed it before. NFS has no way to say that a connection was given up, so a write
// that is still on its way there could land on top of later ones.
var Claim = oncrpc.Procedure{Program: 0x204d494c, Version: 1, Number: 1}

// Token is random, and the same for a connection and its replacements.
type Token [16]byte
