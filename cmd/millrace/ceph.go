package main

import _ "github.com/millrace-storage/millrace/volume/rbd" // rbd:POOL/IMAGE
