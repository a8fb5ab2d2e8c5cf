# llama.cpp's chat layer, as the static library `chat-layer`: the part of its common/ that renders
# templates and reads replies.

set(common "${LLAMA_CPP}/common")
file(GLOB formats "${common}/chat*.cpp" "${common}/parsers/*.cpp")
file(GLOB jinja "${common}/jinja/*.cpp")
file(GLOB schemas "${common}/json-*.cpp")
# value.cpp and json.cpp specialise templates that the others use, so each leads its group.
list(REMOVE_ITEM jinja "${common}/jinja/value.cpp")
list(REMOVE_ITEM formats "${common}/chat-tts-norm.cpp")

add_library(chat-layer STATIC EXCLUDE_FROM_ALL)
add_unity_source(chat-layer chat-formats -O1 ${formats})
add_unity_source(chat-layer chat-jinja -O1 "${common}/jinja/value.cpp" ${jinja} "${common}/chat-tts-norm.cpp")
add_unity_source(chat-layer chat-peg -O1 "${common}/json.cpp" ${schemas}
  "${common}/peg-parser.cpp" "${common}/trie.cpp" "${common}/unicode.cpp")
add_unity_source(chat-layer chat-common -O1 "${common}/common.cpp" "${common}/log.cpp")

set_target_properties(chat-layer PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(chat-layer SYSTEM PUBLIC "${common}" "${LLAMA_CPP}/vendor")
target_link_libraries(chat-layer PUBLIC llama)
# Most of common.cpp calls files that are not built. Nothing here calls it, so the linker drops it.
target_compile_options(chat-layer PRIVATE -ffunction-sections -fdata-sections)
if(APPLE)
  target_link_options(chat-layer INTERFACE LINKER:-dead_strip)
else()
  target_link_options(chat-layer INTERFACE LINKER:--gc-sections LINKER:--exclude-libs,ALL)
endif()
