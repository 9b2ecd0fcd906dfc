# Finds nvcc and chooses the architectures. In a CPU-only build, FOLDNORM_CUDA_VERSION stays empty
# and FOLDNORM_WHY_NO_CUDA has the reason.
set(FOLDNORM_CUDA_VERSION "")
set(FOLDNORM_CUDA_BUILT_FOR "")
set(FOLDNORM_WHY_NO_CUDA "")

macro(leave_out_cuda level why)
  set(FOLDNORM_WHY_NO_CUDA "${why}")
  message(${level} "foldnorm: building for the CPU only, as ${why}")
  return()
endmacro()

if(NOT FOLDNORM_CUDA)
  leave_out_cuda(STATUS "FOLDNORM_CUDA was turned off")
endif()

set(architectures $ENV{CUDAARCHS})
if(NOT architectures)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
endif()
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE listed RESULT_VARIABLE failed ERROR_QUIET)
set(cards "")
if(NOT failed)
  string(REPLACE "." "" listed "${listed}")
  string(REGEX MATCHALL "[0-9]+" cards "${listed}")
  list(REMOVE_DUPLICATES cards)
endif()
if(FOLDNORM_CUDA STREQUAL "IF_GPU" AND NOT architectures AND NOT cards)
  leave_out_cuda(STATUS "no GPU was found and CUDAARCHS named none")
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(FOLDNORM_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT FOLDNORM_NVCC)
    if(FOLDNORM_STRICT)
      message(FATAL_ERROR "foldnorm: nvcc was not found")
    endif()
    leave_out_cuda(WARNING "nvcc was not found on PATH or in CUDACXX")
  endif()
  set(CMAKE_CUDA_COMPILER ${FOLDNORM_NVCC} CACHE FILEPATH "nvcc")
endif()

# Left empty, it would be cached as the compiler's default, and look like a choice the next time.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

if(NOT architectures)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
  foreach(card IN LISTS cards)
    if(known MATCHES "compute_${card}\n")
      list(APPEND architectures ${card})
    endif()
  endforeach()
endif()
if(NOT architectures)
  set(architectures 80-real 90)
endif()

set(CMAKE_CUDA_ARCHITECTURES ${architectures})
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# No fast-math and no implicit contraction: denormals are kept, and variants round alike.
string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr -fmad=false")
if(FOLDNORM_STRICT)
  string(APPEND CMAKE_CUDA_FLAGS
         " -Werror all-warnings -Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
endif()

set(FOLDNORM_CUDA_VERSION ${CMAKE_CUDA_COMPILER_VERSION})
string(REPLACE ";" "," FOLDNORM_CUDA_BUILT_FOR "${architectures}")
message(STATUS "foldnorm: building with CUDA ${FOLDNORM_CUDA_VERSION} for ${FOLDNORM_CUDA_BUILT_FOR}")
