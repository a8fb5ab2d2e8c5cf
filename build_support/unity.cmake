# add_unity_source(TARGET NAME [COLD] SOURCES...) compiles the sources as one file, so that their
# headers are parsed and instantiated once. COLD is for code that decoding spends no time in: -O1.
# CMake's own unity builds cannot give a group its options.
function(add_unity_source target name)
  cmake_parse_arguments(PARSE_ARGV 2 arg COLD "" "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS REPLACE "^.+$" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" text ${lines})
  set(file "${PROJECT_BINARY_DIR}/unity/${name}.cpp")
  file(CONFIGURE OUTPUT "${file}" CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE "${file}")
  if(arg_COLD)
    set_property(SOURCE "${file}" TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS -O1)
  endif()
endfunction()
