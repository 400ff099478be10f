cmake_minimum_required(VERSION 3.18)
project(fpq LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

option(FPQ_CHECKED "Build with sanitizers, and the 16-lane kernels for any processor" OFF)

set(CSRC kernels/csrc)
# nanobind keeps to Python's stable ABI from 3.12 on, and ignores STABLE_ABI before that.
nanobind_add_module(_native NOMINSIZE STABLE_ABI
  ${CSRC}/bindings.cpp ${CSRC}/driver.cpp ${CSRC}/lost_pages.cpp ${CSRC}/pool.cpp
  ${CSRC}/survey.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
if(FPQ_CHECKED)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE -O1 ${SANITIZERS})
  target_link_options(_native PRIVATE ${SANITIZERS})
endif()

# Bit-exact results need every multiply and add rounded by itself, hence -ffp-contract=off.
function(add_instruction_set name lanes)
  add_library(${name} OBJECT ${CSRC}/vector/kernels.cpp)
  target_compile_definitions(${name} PRIVATE FPQ_ISA=${name} FPQ_LANES=${lanes})
  target_compile_options(${name} PRIVATE -O3 -fno-fast-math -ffp-contract=off -fno-math-errno ${ARGN})
  if(FPQ_CHECKED)
    target_compile_definitions(${name} PRIVATE FPQ_INLINE=inline)
    target_compile_options(${name} PRIVATE -O1 ${SANITIZERS})
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These passes reorder unrolled loops until registers spill, at a cost of a fifth in speed.
    target_compile_options(${name} PRIVATE -fno-tree-ter -fno-tree-reassoc)
  endif()
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline 4)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FPQ_X86_64)
if(FPQ_X86_64)
  add_instruction_set(avx2 8 -mavx2 -mfma -mf16c)
  if(FPQ_CHECKED)
    add_instruction_set(avx512 16 -mavx2 -Wno-psabi)
    target_compile_definitions(_native PRIVATE FPQ_EMULATE_AVX512)
  else()
    add_instruction_set(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION fpq_kernels/cpu)
