# Finds nvcc and chooses the architectures. FOLDNORM_CUDA_VERSION stays empty in a CPU-only build.
set(FOLDNORM_CUDA_VERSION "")
set(FOLDNORM_CUDA_BUILT_FOR "")
if(NOT FOLDNORM_CUDA)
  message(STATUS "foldnorm: building for the CPU only, as asked")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(FOLDNORM_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT FOLDNORM_NVCC)
    if(FOLDNORM_STRICT)
      message(FATAL_ERROR "foldnorm: nvcc was not found")
    endif()
    message(WARNING "foldnorm: nvcc was not found, so this build is CPU-only. "
                    "For CUDA, put nvcc on PATH or set CUDACXX, and build again.")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${FOLDNORM_NVCC} CACHE FILEPATH "nvcc")
endif()

# Read before enable_language(), which fills the cache entry with the compiler's default.
set(FOLDNORM_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING
    "As CMAKE_CUDA_ARCHITECTURES. Empty: the cards present, else sm_80 and sm_90 with PTX")
if(NOT FOLDNORM_CUDA_ARCHITECTURES AND NOT CMAKE_CUDA_COMPILER_VERSION AND NOT FOLDNORM_CONFIGURED)
  set(FOLDNORM_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CACHE STRING "" FORCE)
endif()
set(FOLDNORM_CONFIGURED ON CACHE INTERNAL "")
enable_language(CUDA)

set(architectures ${FOLDNORM_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  foreach(card IN LISTS cards)
    if(NOT failed AND known MATCHES "compute_${card}\n")
      list(APPEND architectures ${card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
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
