package main

import _ "github.com/millrace-storage/millrace/hardware" // the command always has cards
