# Builds the C++ kernels in kernels/cpu as one shared library for each instruction set.
# kernels/cpu/library.py loads the fastest one that the processor supports.
#
# The libraries are separate because, within one library, the linker could use the AVX-512 copy of
# an inline function in code that must run on any processor.
cmake_minimum_required(VERSION 3.20)
project(nanoserve LANGUAGES NONE)

include(CheckCXXCompilerFlag)
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: nanoserve will run on its slow PyTorch kernels.")
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

# Adds the library _kernels_<instruction_set>. Any further arguments are compiler flags.
function(add_kernels instruction_set)
  set(target _kernels_${instruction_set})
  set(sources all_reduce attention delta_net encoder encoder_attention experts library linear lora
              pointwise pool rope sample)
  list(TRANSFORM sources REPLACE "(.+)" "kernels/cpu/\\1.cpp")
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${target} PRIVATE cxx_std_17)
  # If the compiler chose where to fuse multiply-adds, it could round differently in each tile
  # shape, and results would depend on the batch. -ffp-contract=off forbids that.
  target_compile_options(${target} PRIVATE -ffp-contract=off -Wall -Wextra ${ARGN})
  # On Arm, GCC's first scheduling pass hoists a tile's loads until its sums spill.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} DESTINATION nanoserve)
endfunction()

# Adds a library as add_kernels does, unless the compiler is too old for the last of its flags.
function(add_kernels_if_possible instruction_set)
  list(GET ARGN -1 newest_flag)
  check_cxx_compiler_flag(${newest_flag} CAN_BUILD_${instruction_set})
  if(CAN_BUILD_${instruction_set})
    add_kernels(${instruction_set} ${ARGN})
  endif()
endfunction()

add_kernels(portable)
target_sources(_kernels_portable PRIVATE kernels/cpu/isa/detect.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 ${avx2})
  add_kernels_if_possible(avx_vnni ${avx2} -mavxvnni)
  add_kernels(avx512 ${avx512})
  add_kernels_if_possible(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels_if_possible(neon_dotprod -march=armv8.2-a+dotprod)
endif()
