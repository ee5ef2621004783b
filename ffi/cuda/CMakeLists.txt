set(JAXOPS_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90a. By default, every generation from Ampere on")
option(JAXOPS_CUDA_DOUBLE "Also build the CUDA library for the host, against a test double" OFF)

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "JAXOPS_CUDA is on, but nvcc was not found. Put it on PATH, or set CUDACXX to it.")
endif()
# The architectures are given as flags below, since CMake before 3.26 doesn't know 90a.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})

if(NOT JAXOPS_CUDA_ARCHITECTURES)
  set(JAXOPS_CUDA_ARCHITECTURES 80 90a)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND JAXOPS_CUDA_ARCHITECTURES 100 120)
  endif()
endif()
list(TRANSFORM JAXOPS_CUDA_ARCHITECTURES REPLACE "^(.+)$" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE gencode)
# Any other card compiles this PTX when the library is first used.
list(APPEND gencode "-gencode=arch=compute_80,code=compute_80")

# JAX loads the nvidia-cublas wheel if it is there, so we prefer it to the toolkit's copy. pip takes
# site-packages off the path of an isolated build, but sysconfig still knows it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import sys, sysconfig; print(sysconfig.get_path('platlib'), *filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
if(cuda_major LESS 13)
  set(wheel nvidia/cublas)
else()
  set(wheel nvidia/cu${cuda_major})
endif()
list(TRANSFORM python_path APPEND /${wheel}/include OUTPUT_VARIABLE wheel_headers)
find_path(CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${wheel_headers} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
find_library(CUBLASLT_LIBRARY libcublasLt.so.${cuda_major}
  HINTS ${CUBLASLT_INCLUDE_DIR}/../lib ${CUBLASLT_INCLUDE_DIR}/../lib64)
if(NOT CUBLASLT_INCLUDE_DIR OR NOT CUBLASLT_LIBRARY)
  message(FATAL_ERROR "JAXOPS_CUDA is on, but cuBLAS for CUDA ${cuda_major} was not found. "
    "Install jax[cuda${cuda_major}] or the nvidia-cublas wheel for ${Python_EXECUTABLE}.")
endif()
get_filename_component(cublaslt_folder ${CUBLASLT_LIBRARY} DIRECTORY)

# The wheel's folder also has the runtime's headers, perhaps of a newer CUDA, and nvcc works only with its own.
# So it is kept from what nvcc compiles.
function(add_cuda_handlers name)
  add_handlers(${name} handler.cc matmul.cc ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${CUBLASLT_INCLUDE_DIR}>" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(${name} PRIVATE JAXOPS_CUDA)
  target_link_libraries(${name} PRIVATE ${CUBLASLT_LIBRARY} Threads::Threads)
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
endfunction()

add_cuda_handlers(jaxops_cuda epilogue.cu)
# As on the CPU, fused multiply-adds are written out.
target_compile_options(jaxops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;${gencode}>")
# cuBLASLt is looked for in a wheel installed beside jaxops, then where it was at build time.
set_target_properties(jaxops_cuda PROPERTIES INSTALL_RPATH "$ORIGIN/../${wheel}/lib;${cublaslt_folder}")
install(TARGETS jaxops_cuda LIBRARY DESTINATION jaxops)

if(JAXOPS_CUDA_DOUBLE)
  add_cuda_handlers(jaxops_cuda_double tests/cublaslt_double.cc tests/runtime_double.cc)
  # Our calls must reach the double's functions, not the real ones of the same names.
  target_link_options(jaxops_cuda_double PRIVATE LINKER:-Bsymbolic)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(jaxops_cuda_double PRIVATE -O1 -g0 -Wno-unknown-pragmas ${sanitizers})
  target_link_options(jaxops_cuda_double PRIVATE ${sanitizers})
endif()
