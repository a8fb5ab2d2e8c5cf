# Installs the licences of the code that the package holds, beside its libraries.

set(licenses dflash_gguf/cython_ext/lib/licenses)
install(FILES "${LLAMA_CPP}/LICENSE" DESTINATION ${licenses} RENAME llama.cpp.txt)
install(FILES "${LLAMA_CPP}/licenses/LICENSE-jsonhpp" DESTINATION ${licenses} RENAME nlohmann-json.txt)

# Those two hold code by others, who are named only in its comments.
set(notices "These files of llama.cpp also hold code by the following, under the terms of llama.cpp.txt.\n")
foreach(name ggml/src/ggml-cpu/llamafile/sgemm.cpp ggml/src/ggml-cpu/ops.cpp vendor/nlohmann/json.hpp)
  file(STRINGS "${LLAMA_CPP}/${name}" lines ENCODING UTF-8 REGEX "^//.*Copyright")
  list(REMOVE_DUPLICATES lines)
  list(JOIN lines "\n" lines)
  string(APPEND notices "\n${name}\n${lines}\n")
endforeach()
file(WRITE "${PROJECT_BINARY_DIR}/notices.txt" "${notices}")
install(FILES "${PROJECT_BINARY_DIR}/notices.txt" DESTINATION ${licenses})

if(DFLASH_GGUF_PORTABLE)
  # auditwheel adds the library.
  install(FILES "${CMAKE_CURRENT_LIST_DIR}/libgomp.txt" DESTINATION ${licenses})
endif()
