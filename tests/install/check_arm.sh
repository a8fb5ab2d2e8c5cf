#!/usr/bin/env bash
# Every native source of ours compiles for 64-bit Arm, and the kernels are right on emulated Arm CPUs.
# Needs g++-aarch64-linux-gnu and qemu-user. The modules are not linked or run: that would take Arm
# builds of Python and libllama.
set -euo pipefail
# As `make install` left them: Python, the build's folder, and that of its downloads.
python=$1 build=$2 downloads=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

llama=$("$python" build_support/llama_source.py "$downloads")/vendor/llama.cpp
headers=(-Icython_ext/csrc -I"$llama/include" -I"$llama/ggml/include" -I"$llama/common"
  -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')")

mapfile -t sources < <(find cython_ext -name '*.c' -o -name '*.cpp')
for module in cython_ext/*.pyx; do
  sources+=("$build/package-c/$(basename "$module" .pyx)".c*)
done
for i in "${!sources[@]}"; do
  case ${sources[i]} in
    *.c) compiler=(aarch64-linux-gnu-gcc -Werror=implicit-function-declaration) ;;
    */csrc/*) compiler=(aarch64-linux-gnu-g++ -std=c++17 -fno-access-control -I"$llama/src") ;;
    *) compiler=(aarch64-linux-gnu-g++ -std=c++17) ;;
  esac
  "${compiler[@]}" -O1 -fPIC "${headers[@]}" -c "${sources[i]}" -o "$work/$i.o"
done
objects=$(readelf -h "$work"/*.o | grep -c AArch64)
echo "$objects of ${#sources[@]} sources compiled for AArch64"
[ "$objects" -eq "${#sources[@]}" ]

aarch64-linux-gnu-gcc -O3 -ffp-contract=off -static "${headers[@]}" \
  tests/kernels/check_sets.c cython_ext/csrc/{dispatch.c,generic/set.c,arm/neon.c} -lm -o "$work/check"
# The first has the dot product extension, and the second does not.
[ "$(qemu-aarch64 -cpu neoverse-n1 "$work/check" | tee /dev/stderr)" = $'checked neon\nchecked generic' ]
[ "$(qemu-aarch64 -cpu cortex-a72 "$work/check" | tee /dev/stderr)" = 'checked generic' ]
