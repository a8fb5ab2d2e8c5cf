# llama-cpp-python forces this option on, for a library that neither it nor we load and that is a
# third of the build. Included after llama.cpp's project(), a plain variable hides the forced one.
set(LLAMA_BUILD_COMMON OFF)
