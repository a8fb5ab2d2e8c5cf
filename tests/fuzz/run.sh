#!/bin/sh
# run.sh PYTHON SECONDS: fuzz each parser in turn, and stop at the first finding.
set -eu
tests=$(cd "$(dirname "$0")/.." && pwd)
for job in gguf:header gguf:pair checkpoint:json checkpoint:weights checkpoint:draft checkpoint:target; do
    echo "Fuzzing $job for $2 s"
    PYTHONPATH=$tests "$1" "$tests/fuzz/fuzz_${job%:*}.py" "${job#*:}" -max_total_time="$2" -verbosity=0
done
