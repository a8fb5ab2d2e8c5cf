# Builds libllama and ggml from the pinned source, under names of our own.
# Sets LLAMA_CPP, the source's folder, and LLAMA_LIBRARIES, the targets that the package holds.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/llama_source.py" "${DFLASH_GGUF_DOWNLOADS}"
  OUTPUT_VARIABLE unpacked OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/llama_source.py")
set(LLAMA_CPP "${unpacked}/vendor/llama.cpp")

# Or they would ask git, which would answer for our checkout.
set(LLAMA_BUILD_COMMIT f5e6915c2)
set(LLAMA_BUILD_NUMBER 0)
set(GIT_EXE OFF)

set(BUILD_SHARED_LIBS ON)
option(GGML_RPC "Build the RPC back end, for workers" ON)
option(LLAMA_ALL_WARNINGS "Show the compiler's warnings about llama.cpp" OFF)
if(DFLASH_GGUF_PORTABLE)
  set(GGML_NATIVE OFF)
  set(GGML_BACKEND_DL ON)
  set(GGML_CPU_ALL_VARIANTS ON)
  set(GGML_RPC_RDMA OFF)
  # Any x86-64, AVX2, AVX-512, and AVX-512 with VNNI. ggml loads the best that the CPU can run.
  set(cpu_variants x64 haswell skylakex icelake)
endif()

# Linux shares a "unique" symbol across the process, even with another copy of llama.cpp.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)
# EXCLUDE_FROM_ALL also drops its rules for installing headers and the like.
add_subdirectory("${LLAMA_CPP}" llama.cpp EXCLUDE_FROM_ALL)

set(LLAMA_LIBRARIES llama ggml ggml-base)
set(folders "${LLAMA_CPP}/ggml/src")
while(folders)
  list(POP_FRONT folders folder)
  get_directory_property(below DIRECTORY "${folder}" SUBDIRECTORIES)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  list(APPEND folders ${below})
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(NOT type MATCHES "^(SHARED|MODULE)_LIBRARY$")
      continue()
    endif()
    string(REGEX REPLACE "^ggml-cpu-" "" variant ${target})
    if(DFLASH_GGUF_PORTABLE AND NOT variant STREQUAL target AND NOT variant IN_LIST cpu_variants)
      # ggml depends on all 14 variants, so the others are left with nothing to compile.
      set_target_properties(${target} PROPERTIES SOURCES "" LINK_LIBRARIES "")
      add_unity_source(${target} empty "")
    else()
      list(APPEND LLAMA_LIBRARIES ${target})
    endif()
  endforeach()
endwhile()
list(REMOVE_DUPLICATES LLAMA_LIBRARIES)

foreach(target IN LISTS LLAMA_LIBRARIES)
  set_property(TARGET ${target} PROPERTY VERSION)
  set_property(TARGET ${target} PROPERTY SOVERSION)
  set_property(TARGET ${target} PROPERTY PUBLIC_HEADER)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib" INSTALL_RPATH "${ORIGIN}")
  # A loader takes any library of the same soname, such as llama-cpp-python's, for ours.
  # Back ends that ggml opens itself have none, and must keep the names that it looks for.
  get_target_property(type ${target} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    set_target_properties(${target} PROPERTIES OUTPUT_NAME dflash-${target})
  endif()
endforeach()

# libllama is most of the build, so its files are compiled in groups.
set_target_properties(llama PROPERTIES SOURCES "" UNITY_BUILD OFF
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
file(GLOB models "${LLAMA_CPP}/src/models/*.cpp")
file(GLOB rest "${LLAMA_CPP}/src/*.cpp")
# Moves the files whose names match out of the list `from`, into a group.
macro(llama_group name level from pattern)
  set(group ${${from}})
  list(FILTER group INCLUDE REGEX "/(${pattern})\\.cpp$")
  list(REMOVE_ITEM ${from} ${group})
  add_unity_source(llama llama-${name} "${level}" ${group})
endmacro()
# What runs for each token comes first, since the linker keeps the first copy of an inline function.
llama_group(decoding "" rest "llama-(batch|context|cparams|graph|hparams|impl|io|moe-cache)")
llama_group(memory "" rest "llama-(kv-cache|memory)[^/]*")
llama_group(sampler "" rest "llama-(grammar|sampler)")
llama_group(tokenizer "" rest "llama-vocab|unicode")
# deepseek4.cpp and modern-bert.cpp each define a name that a file of the second group does too.
llama_group(models-1 -O1 models "[a-f][^/]*|modern-bert")
llama_group(models-2 -O1 models "[^/]*")
llama_group(loading -O1 rest "llama[^/]*")
llama_group(tables -O0 rest "unicode-data")

# One file of ours, which needs the classes that libllama does not export.
set(kv_cells "${PROJECT_SOURCE_DIR}/cython_ext/csrc/kv_cells.cpp")
target_sources(llama PRIVATE "${kv_cells}")
set_source_files_properties("${kv_cells}" TARGET_DIRECTORY llama PROPERTIES
  INCLUDE_DIRECTORIES "${LLAMA_CPP}/src" COMPILE_OPTIONS "-O1;-fno-access-control")
