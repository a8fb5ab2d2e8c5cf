"""`check_wheel.py WHEEL` checks that it holds each library once, and their licences."""

import re
import sys
from pathlib import PurePath
from zipfile import ZipFile

LIBRARIES = """libdflash-llama libdflash-ggml libdflash-ggml-base libggml-rpc libgomp
    libggml-cpu-x64 libggml-cpu-haswell libggml-cpu-skylakex libggml-cpu-icelake"""
LICENSES = "LICENSE llama.cpp.txt nlohmann-json.txt notices.txt libgomp.txt"

with ZipFile(sys.argv[1]) as wheel:
    files = [PurePath(entry.filename) for entry in wheel.infolist() if not entry.is_dir()]
# auditwheel puts a hash in the name of a library that it adds.
libraries = [re.match(r"(lib.+?)(-[0-9a-f]{8})?\.so", file.name) for file in files]
found = sorted(match[1] for match in libraries if match)
assert found == sorted(LIBRARIES.split()), found
licenses = {file.name for file in files if file.parent.name == "licenses"}
assert licenses == set(LICENSES.split()), licenses
print(f"{PurePath(sys.argv[1]).name} holds {', '.join(found)}")
