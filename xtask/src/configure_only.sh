#!/bin/sh
# Stands in for cmake. The ibverbs crate would compile all of rdma-core, but uses only the headers that configuring lays out.
[ "$1" = --build ] || exec cmake "$@"
