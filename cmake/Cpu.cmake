# The CPU kernels, as an object library for each instruction set, listed in FOLDNORM_CPU_TARGETS.
# FOLDNORM_BUILT_SETS names the sets that have all kernels.
set(native baseline)
if(FOLDNORM_CPU_KERNELS STREQUAL "NATIVE")
  file(STRINGS /proc/cpuinfo flags REGEX "^flags" LIMIT_COUNT 1)
  if(flags MATCHES " avx512bw" AND flags MATCHES " avx512dq" AND flags MATCHES " avx512vl")
    set(native avx512)
  elseif(flags MATCHES " avx2" AND flags MATCHES " fma")
    set(native avx2)
  endif()
endif()

file(GLOB cpu_kernels CONFIGURE_DEPENDS src/*/cpu/kernels.cpp)
set(searches ${PROJECT_SOURCE_DIR}/src/fingerprints/cpu/kernels.cpp)

macro(add_cpu_kernels isa)
  if(NOT FOLDNORM_CPU_KERNELS STREQUAL "NATIVE" OR native STREQUAL "${isa}")
    add_library(foldnorm_${isa} OBJECT ${cpu_kernels})
    list(APPEND built_sets ${isa})
  else()
    # The searches take seconds, and a processor may need those of the set before its own.
    add_library(foldnorm_${isa} OBJECT ${searches})
  endif()
  target_include_directories(foldnorm_${isa} PRIVATE include)
  target_compile_definitions(foldnorm_${isa} PRIVATE FOLDNORM_ISA=${isa})
  target_compile_options(foldnorm_${isa} PRIVATE -fno-math-errno ${ARGN})
  list(APPEND FOLDNORM_CPU_TARGETS foldnorm_${isa})
endmacro()

# The baseline comes first: of a standard function that several define, the linker keeps the first.
set(FOLDNORM_CPU_TARGETS "")
add_cpu_kernels(baseline)
target_sources(foldnorm_baseline PRIVATE src/loss/cpu/diagnosis.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 header.
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                  "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized$<SEMICOLON>-Wno-uninitialized>")
  set_source_files_properties(${searches} PROPERTIES COMPILE_OPTIONS
                              "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,foldnorm_avx512>:-mavx512vpopcntdq>")
endif()
list(JOIN built_sets "," FOLDNORM_BUILT_SETS)
