#!/bin/sh
# Runs a compiler, and writes the checksum of its output to OUTPUT.sum. For each source, ccache then reads that in place
# of a precompiled header of 90 MB.
"$@" || exit
while [ "$1" != -o ]; do shift; done
cmake -E sha1sum "$2" >"$2.sum" || rm -f "$2.sum"
