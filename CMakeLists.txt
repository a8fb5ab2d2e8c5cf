# The native half of the package: llama.cpp and the Cython modules. pyproject.toml lists the rest.
cmake_minimum_required(VERSION 3.24...3.31)
project(dflash-gguf C CXX)

option(DFLASH_GGUF_PORTABLE "Build for any x86-64 CPU, not for this one" OFF)
set(DFLASH_GGUF_DOWNLOADS "${PROJECT_BINARY_DIR}/downloads" CACHE PATH "Where llama.cpp's source is unpacked")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# An editable install runs the libraries where they are built. A GPU's toolkit stays where it is.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(APPLE)
  set(ORIGIN @loader_path)
else()
  set(ORIGIN $ORIGIN)
endif()

include(build_support/unity.cmake)
include(build_support/llama_cpp.cmake)
include(build_support/chat_layer.cmake)
include(build_support/modules.cmake)

add_package(package)
add_package(sanitized SANITIZED)

if(SKBUILD_STATE STREQUAL editable)
  # mypy and lint-imports cannot follow an import hook, so the package goes on the path as links.
  file(WRITE "${PROJECT_BINARY_DIR}/dflash_gguf.pth" "${PROJECT_BINARY_DIR}/package\n")
  install(FILES "${PROJECT_BINARY_DIR}/dflash_gguf.pth" DESTINATION .)
else()
  get_target_property(modules package MANUALLY_ADDED_DEPENDENCIES)
  file(GLOB python_files cython_ext/*.py cython_ext/*.pyi)
  install(FILES ${python_files} DESTINATION dflash_gguf/cython_ext)
  install(TARGETS ${modules} LIBRARY DESTINATION dflash_gguf/cython_ext)
  install(TARGETS ${LLAMA_LIBRARIES} LIBRARY DESTINATION dflash_gguf/cython_ext/lib)
  include(build_support/licenses.cmake)
endif()
