#!/usr/bin/env bash
# Every native source compiles for 64-bit Arm, and the kernels are right on emulated Arm CPUs.
# Needs g++-aarch64-linux-gnu and qemu-user. The modules are not linked or run: that would take Arm
# builds of Python and libllama.
set -euo pipefail
python=${1:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ LDFLAGS=-fsyntax-only \
  DFLASH_GGUF_DEBUG=1 CFLAGS='-Werror=implicit-function-declaration' \
  "$python" setup.py --quiet build_ext --build-temp "$work" --build-lib "$work/lib"

sources=$(find cython_ext -name '*.pyx' -o -name '*.c' | wc -l)
objects=$(find "$work" -name '*.o' -exec readelf -h {} + | grep -c AArch64)
echo "$objects of $sources sources compiled for AArch64"
[ "$objects" -eq "$sources" ]

headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/include
aarch64-linux-gnu-gcc -O3 -ffp-contract=off -static -I"$headers" -Icython_ext/csrc \
  tests/kernels/check_sets.c cython_ext/csrc/{dispatch.c,generic/set.c,arm/neon.c} -lm -o "$work/check"
# The first has the dot product extension, and the second does not.
[ "$(qemu-aarch64 -cpu neoverse-n1 "$work/check" | tee /dev/stderr)" = $'checked neon\nchecked generic' ]
[ "$(qemu-aarch64 -cpu cortex-a72 "$work/check" | tee /dev/stderr)" = 'checked generic' ]
