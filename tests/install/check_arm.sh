#!/usr/bin/env bash
# Every native source compiles for 64-bit Arm. Needs the cross compiler g++-aarch64-linux-gnu.
# Nothing is linked or run: that would take Arm builds of Python and libllama.
set -euo pipefail
python=${1:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ LDFLAGS=-fsyntax-only \
  DFLASH_GGUF_DEBUG=1 CFLAGS='-Werror=implicit-function-declaration' \
  "$python" setup.py --quiet build_ext --build-temp "$work" --build-lib "$work/lib"

sources=$(ls cython_ext/*.pyx cython_ext/csrc/*.c | wc -l)
objects=$(find "$work" -name '*.o' -exec readelf -h {} + | grep -c AArch64)
echo "$objects of $sources sources compiled for AArch64"
[ "$objects" -eq "$sources" ]
