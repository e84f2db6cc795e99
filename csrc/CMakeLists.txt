cmake_minimum_required(VERSION 3.18)
project(core_engine_cpu LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE
  bindings/attention.cpp bindings/experts.cpp bindings/kernels.cpp bindings/module.cpp bindings/recurrent.cpp
  ops/attention.cpp ops/attention_plan.cpp ops/compact_matrix.cpp ops/dense_matrix.cpp ops/experts.cpp
  ops/fixed_matrix.cpp ops/kv_cache.cpp ops/linear.cpp ops/matrix.cpp ops/operation.cpp ops/packed_layout.cpp
  ops/packed_matrix.cpp ops/packed_writer.cpp ops/recurrent.cpp ops/routing.cpp ops/rowwise.cpp
  bindings/low_rank.cpp ops/low_rank.cpp bindings/sampling.cpp ops/sampling.cpp
  runtime/memory.cpp runtime/placement.cpp runtime/team.cpp runtime/thread_plan.cpp
  simd/instruction_set.cpp)
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
# A compiler that may fuse a multiply with an add could do so for one tile shape and not for another.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

# Compiles simd/FIRST.cpp, which defines the InstructionSet of each of `names`, with the flags that follow.
function(instruction_set names)
  list(GET names 0 first)
  target_sources(_native PRIVATE simd/${first}.cpp)
  set_property(SOURCE simd/${first}.cpp PROPERTY COMPILE_OPTIONS ${ARGN})
  set(INSTRUCTION_SETS ${INSTRUCTION_SETS} ${names} PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  instruction_set(portable)
  instruction_set("avx2;avx2_int16" ${AVX2})
  instruction_set(avx512 ${AVX512})
  instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  instruction_set(avx512_bf16 ${AVX512} -mavx512bf16)
  # Skylake and its kin decode a loop afresh each time round if a jump in it touches a 32-byte boundary.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries ASSEMBLER_ALIGNS_JUMPS)
  target_compile_options(_native PRIVATE $<$<BOOL:${ASSEMBLER_ALIGNS_JUMPS}>:-Wa,-mbranches-within-32B-boundaries>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  instruction_set(neon)
  instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
  instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
else()
  instruction_set(portable)
endif()
list(JOIN INSTRUCTION_SETS , SET_NAMES)
set_property(SOURCE simd/instruction_set.cpp PROPERTY COMPILE_DEFINITIONS INSTRUCTION_SETS=${SET_NAMES})

if(SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_compile_definitions(_native PRIVATE _GLIBCXX_SANITIZE_VECTOR)  # also guards a vector's spare capacity
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _native LIBRARY DESTINATION core_engine_builtin/cpu)
