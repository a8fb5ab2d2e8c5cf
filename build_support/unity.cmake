# add_unity_source(TARGET NAME LEVEL SOURCES...) compiles files of llama.cpp as one, so that their
# headers are parsed and instantiated once. LEVEL is an option such as -O1, or "" for the build's
# own. CMake's unity builds cannot give a group its options.
function(add_unity_source target name level)
  set(lines ${ARGN})
  list(TRANSFORM lines REPLACE "^.+$" "#include \"\\0\"\n")
  string(JOIN "" text ${lines})
  string(REPLACE "${LLAMA_CPP}/" "" text "${text}")
  set(file "${PROJECT_BINARY_DIR}/unity/${name}.cpp")
  file(CONFIGURE OUTPUT "${file}" CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE "${file}")
  set_source_files_properties("${file}" TARGET_DIRECTORY ${target} PROPERTIES
    INCLUDE_DIRECTORIES "${LLAMA_CPP}" COMPILE_OPTIONS "${level}")
endfunction()
