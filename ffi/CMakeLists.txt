cmake_minimum_required(VERSION 3.20)
project(jaxops LANGUAGES NONE)

option(JAXOPS_LIBRARY "Build the XLA FFI library (needs jaxlib's headers)" ON)
option(JAXOPS_CUDA "Build the CUDA library too (needs nvcc and cuBLAS)" OFF)
option(JAXOPS_SELFTEST "Build the C++ tests" OFF)

# The package works through XLA alone, so a missing compiler must not fail the install.
set(without_compiler WARNING)
if(JAXOPS_CUDA)
  set(without_compiler FATAL_ERROR)
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(${without_compiler} "No C++ compiler found: jaxops is installed without its CPU kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(${without_compiler} "The CPU kernels need GCC or Clang: jaxops is installed without them.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Fused multiply-adds are written out. Left to the compiler, a loop and its tail could round differently.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>")
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
find_package(Threads REQUIRED)

# Each op family's folder has a handlers.cc, for XLA. Its other sources need no XLA.
set(families arithmetic attention conv cross_entropy dropout gated group_norm linear norm packed quantize)
list(TRANSFORM families REPLACE "^(.+)$" "cpu/\\1/handlers.cc" OUTPUT_VARIABLE handlers)
list(TRANSFORM families REPLACE "^(.+)$" "cpu/\\1/*.cc" OUTPUT_VARIABLE patterns)
file(GLOB drivers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cpu/*.cc cpu/product/*.cc ${patterns})
list(REMOVE_ITEM drivers ${handlers})

add_library(jaxops_core STATIC ${drivers})
target_link_libraries(jaxops_core PUBLIC Threads::Threads)

# Compiles vector code once more, into the namespace jaxops::<name>.
function(add_vector_code target source name header)
  add_library(jaxops_${name} OBJECT cpu/vector/${source})
  target_compile_definitions(jaxops_${name} PRIVATE
    JAXOPS_ISA=${name} JAXOPS_ISA_HEADER="${header}")
  target_compile_options(jaxops_${name} PRIVATE -Wno-psabi ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:jaxops_${name}>)
endfunction()

function(add_instruction_set target name header)
  add_vector_code(${target} kernels.cc ${name} cpu/vector/isa/${header}.h ${ARGN})
endfunction()

include(CheckCXXCompilerFlag)

# The int8 microkernel for an extension, if the compiler has its flag.
function(add_quads name flag)
  check_cxx_compiler_flag(${flag} compiles_${name})
  if(compiles_${name})
    add_vector_code(jaxops_core quads.cc ${name} cpu/vector/isa/${name}.h ${flag} ${ARGN})
    target_compile_definitions(jaxops_core PRIVATE JAXOPS_QUADS)
  endif()
endfunction()

add_instruction_set(jaxops_core baseline portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(jaxops_core avx2 avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_instruction_set(jaxops_core avx512 avx512 ${avx512})
  check_cxx_compiler_flag(-mavx512bf16 compiles_avx512_bf16)  # From GCC 10 and Clang 9.
  if(compiles_avx512_bf16)
    add_vector_code(jaxops_core pairs.cc avx512_bf16 cpu/vector/isa/avx512_bf16.h ${avx512} -mavx512bf16)
    target_compile_definitions(jaxops_core PRIVATE JAXOPS_AVX512_BF16)
  endif()
  add_quads(avx512_vnni -mavx512vnni ${avx512})
  target_compile_definitions(jaxops_core PRIVATE JAXOPS_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(jaxops_core neon neon)
  add_quads(neon_dotprod -march=armv8.2-a+dotprod)
  target_compile_definitions(jaxops_core PRIVATE JAXOPS_ARM)
endif()

if(JAXOPS_LIBRARY OR JAXOPS_CUDA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import jaxlib.version as v, os; print(os.path.dirname(v.__file__), v.__version__, sep=';', end='')"
    OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
  list(GET jaxlib 0 jaxlib_directory)
  list(GET jaxlib 1 jaxlib_version)

  add_library(jaxops_call OBJECT cpu/handlers/call.cc)
  target_include_directories(jaxops_call SYSTEM PUBLIC ${jaxlib_directory}/include)
  target_compile_definitions(jaxops_call PRIVATE JAXOPS_JAXLIB_VERSION="${jaxlib_version}")
endif()

# A library that jaxops/backends/native/loader.py can load.
function(add_handlers name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE jaxops_call)
  set_target_properties(${name} PROPERTIES PREFIX lib SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

if(JAXOPS_LIBRARY)
  add_handlers(jaxops_cpu cpu/handlers/invoke.cc cpu/handlers/library.cc ${handlers})
  target_link_libraries(jaxops_cpu PRIVATE jaxops_core)
  install(TARGETS jaxops_cpu LIBRARY DESTINATION jaxops)
endif()

if(JAXOPS_CUDA)
  add_subdirectory(cuda)
endif()

if(JAXOPS_SELFTEST)
  file(GLOB tests CONFIGURE_DEPENDS tests/*.cc)
  add_executable(selftest ${tests})
  # AVX-512's tile shape, pairs and quads in portable code, so that any CPU can test them.
  set(wide -DJAXOPS_LANES=16 -DJAXOPS_TILE_ROWS=12)
  add_instruction_set(selftest wide portable ${wide})
  add_vector_code(selftest pairs.cc wide_pairs tests/portable_pairs.h ${wide})
  add_vector_code(selftest quads.cc wide_quads tests/portable_quads.h ${wide})
  target_link_libraries(selftest PRIVATE jaxops_core)
  target_link_options(selftest PRIVATE -Wl,--wrap=aligned_alloc)
endif()
