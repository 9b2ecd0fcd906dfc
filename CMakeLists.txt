cmake_minimum_required(VERSION 3.25)
project(foldnorm VERSION 0.1.0 LANGUAGES CXX)

set(FOLDNORM_CUDA ON CACHE STRING
    "The CUDA kernels. ON: if nvcc is found. IF_GPU: if a card is also present or named. OFF: never")
set(FOLDNORM_CPU_KERNELS ALL CACHE STRING
    "The CPU kernels. ALL: for every instruction set. NATIVE: for the best of this processor")
option(FOLDNORM_TESTS "Build the C++ tests" OFF)
option(FOLDNORM_STRICT "Fail on a warning, a register spill, or a missing nvcc or GoogleTest" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/Cuda.cmake)

include_directories(src)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
                    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${FOLDNORM_STRICT}>>:-Werror>")

include(cmake/Cpu.cmake)  # first, since its longest files should start first

add_library(foldnorm_plan OBJECT src/plan/cpu.cpp src/plan/forced.cpp src/plan/geometry.cpp
            src/plan/cuts.cpp src/plan/row_norm_backward.cpp src/plan/row_norm_forward.cpp
            src/plan/row_pass.cpp src/plan/tanimoto.cpp src/plan/column_tanimoto.cpp
            src/plan/exact_tanimoto.cpp src/plan/overlap_loss.cpp src/plan/tile.cpp
            src/plan/channel_norm.cpp src/plan/image_norm.cpp src/plan/image_pass.cpp
            src/plan/image_cuts.cpp src/plan/segments.cpp src/plan/fingerprints.cpp
            src/plan/row_norm_resident.cpp src/plan/group_rows.cpp src/plan/loss_planes.cpp)
target_include_directories(foldnorm_plan PUBLIC include)

add_library(foldnorm SHARED src/api/checks.cpp src/api/entry_points.cpp src/cpu/choose.cpp
            src/api/image_checks.cpp src/api/fingerprint_checks.cpp)
add_library(foldnorm::foldnorm ALIAS foldnorm)
target_include_directories(foldnorm PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(foldnorm PUBLIC cxx_std_20)
target_link_libraries(foldnorm PRIVATE foldnorm_plan ${FOLDNORM_CPU_TARGETS})
# On one file, so that a change in them rebuilds no other.
set_property(SOURCE src/api/entry_points.cpp PROPERTY COMPILE_DEFINITIONS
             FOLDNORM_CUDA_VERSION="${FOLDNORM_CUDA_VERSION}"
             FOLDNORM_CUDA_ARCHITECTURES="${FOLDNORM_CUDA_BUILT_FOR}"
             FOLDNORM_WHY_NO_CUDA="${FOLDNORM_WHY_NO_CUDA}")

if(FOLDNORM_CUDA_VERSION)
  target_sources(foldnorm PRIVATE
    src/cuda/row_norm_staged_backward.cu src/cuda/row_norm_staged_forward.cu
    src/cuda/row_norm_direct_backward.cu src/cuda/row_norm_direct_forward.cu
    src/cuda/row_norm_shifted_forward.cu src/cuda/row_norm_even_forward.cu
    src/cuda/row_norm_widening_forward.cu src/cuda/row_norm_resident_forward.cu
    src/cuda/loss_backward.cu src/cuda/loss_forward.cu src/cuda/tanimoto_columns.cu
    src/cuda/tanimoto_exact.cu src/cuda/tanimoto_pairwise.cu src/cuda/tanimoto_query.cu
    src/cuda/image_norm_backward.cu src/cuda/image_norm_forward.cu src/cuda/channel_norm.cu
    src/cuda/image_norm_small.cu src/cuda/fingerprint_pairs.cu src/cuda/fingerprint_top_k.cu
    src/cuda/image_norm_rows.cu src/cuda/loss_planes.cu
    src/cuda/row_norm.cu src/cuda/tanimoto.cu src/cuda/floor.cu src/cuda/device.cu)
  target_link_libraries(foldnorm PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(foldnorm PRIVATE src/cuda/absent.cpp)
endif()
# CUDA's runtime is linked in and kept private, so the library loads beside any other version of it.
target_link_options(foldnorm PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

include(cmake/Install.cmake)

if(FOLDNORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
