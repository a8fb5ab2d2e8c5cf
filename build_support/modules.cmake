# Builds each cython_ext/*.pyx as a module.

set(native "${PROJECT_SOURCE_DIR}/cython_ext")
file(GLOB cython_sources CONFIGURE_DEPENDS "${native}/*.pyx")
file(GLOB declarations CONFIGURE_DEPENDS "${native}/*.pxd")
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS "${native}/csrc/*.c")
# llama.cpp throws; only C++ can turn that into a Python exception.
set(cxx_modules chat context head_context model sampler tokenizer)
# The modules with loops to vectorise. The rest build in half the time without -O3.
set(hot_modules kernels quantize ring)

# Makes `folder` hold the sources under their import names, as links.
function(link_sources folder)
  file(GLOB old "${folder}/*" "${folder}/cython_ext/*")
  foreach(path IN LISTS old)
    # Modules stay for the next build, unless their source has gone.
    cmake_path(GET path STEM name)
    if(IS_SYMLINK "${path}" OR (path MATCHES "\\.so$" AND NOT EXISTS "${native}/${name}.pyx"))
      file(REMOVE "${path}")
    endif()
  endforeach()
  file(MAKE_DIRECTORY "${folder}/cython_ext")
  file(GLOB packages RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/*/__init__.py")
  list(TRANSFORM packages REPLACE "/.*" "")
  list(REMOVE_ITEM packages api cython_ext)
  file(GLOB files RELATIVE "${PROJECT_SOURCE_DIR}"
    "${PROJECT_SOURCE_DIR}/api/*.*" "${native}/*.py" "${native}/*.py[ix]" "${native}/*.pxd")
  foreach(source IN LISTS packages files)
    string(REGEX REPLACE "^api/" "" name "${source}")
    file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${source}" "${folder}/${name}" SYMBOLIC)
  endforeach()
  file(CREATE_LINK "${PROJECT_BINARY_DIR}/lib" "${folder}/cython_ext/lib" SYMBOLIC)
endfunction()

# add_package(NAME [SANITIZED]) is a target that leaves an importable dflash_gguf in the build's
# folder NAME. Cython reads its sources there too, since it finds a .pxd by its import name.
function(add_package package)
  cmake_parse_arguments(PARSE_ARGV 1 arg SANITIZED "" "")
  set(root "${PROJECT_BINARY_DIR}/${package}")
  link_sources("${root}/dflash_gguf")
  file(MAKE_DIRECTORY "${root}-c")
  if(arg_SANITIZED)
    add_custom_target(${package})
    set(directives cdivision=True,boundscheck=True)
  else()
    add_custom_target(${package} ALL)
    set(directives cdivision=True,boundscheck=False)
  endif()

  foreach(source IN LISTS cython_sources)
    cmake_path(GET source STEM name)
    set(target ${package}-${name})
    if(name IN_LIST cxx_modules)
      set(translated "${root}-c/${name}.cpp")
      set(language --cplus)
    else()
      set(translated "${root}-c/${name}.c")
      set(language "")
    endif()
    add_custom_command(OUTPUT "${translated}" DEPENDS "${source}" ${declarations}
      COMMAND Python::Interpreter -m cython -3 ${language} -X ${directives}
              dflash_gguf/cython_ext/${name}.pyx -o "${translated}"
      WORKING_DIRECTORY "${root}" VERBATIM)

    Python_add_library(${target} MODULE WITH_SOABI "${translated}")
    add_dependencies(${package} ${target})
    set_target_properties(${target} PROPERTIES
      OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY "${root}/dflash_gguf/cython_ext"
      INSTALL_RPATH "${ORIGIN}/lib" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
    target_include_directories(${target} PRIVATE "${native}/csrc")
    target_link_libraries(${target} PRIVATE llama)
    # A row must round alike in every kernel variant, so the compiler may not fuse at will.
    target_compile_options(${target} PRIVATE -ffp-contract=off)
    if(arg_SANITIZED)
      set(checks -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=vptr)
      set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
      target_compile_options(${target} PRIVATE -O1 -g1 -UNDEBUG ${checks})
      target_link_options(${target} PRIVATE ${checks})
    elseif(name IN_LIST hot_modules)
      target_compile_options(${target} PRIVATE -O3 -fwrapv)
    else()
      target_compile_options(${target} PRIVATE -O1 -fwrapv)
    endif()
  endforeach()

  target_sources(${package}-kernels PRIVATE ${kernel_sources})
  if(TARGET ${package}-chat)
    target_link_libraries(${package}-chat PRIVATE chat-layer)
  endif()
endfunction()
