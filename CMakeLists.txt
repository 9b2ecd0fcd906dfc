cmake_minimum_required(VERSION 3.25)
project(foldnorm VERSION 0.2.0 LANGUAGES CXX)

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

# A file's folder says what it is built into.
file(GLOB plans CONFIGURE_DEPENDS src/*/plan/*.cpp)
file(GLOB entry_points CONFIGURE_DEPENDS src/*/*.cpp)
file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS src/*.cu)

add_library(foldnorm_plan OBJECT ${plans})
target_include_directories(foldnorm_plan PUBLIC include)

list(APPEND entry_points src/common/cpu/instruction_set.cpp)
add_library(foldnorm SHARED ${entry_points})
add_library(foldnorm::foldnorm ALIAS foldnorm)
target_include_directories(foldnorm PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(foldnorm PUBLIC cxx_std_20)
target_link_libraries(foldnorm PRIVATE foldnorm_plan ${FOLDNORM_CPU_TARGETS})
# On the few files that read them, so that a change in them rebuilds no kernel.
set_property(SOURCE ${entry_points} PROPERTY COMPILE_DEFINITIONS
             FOLDNORM_BUILT_SETS=${FOLDNORM_BUILT_SETS}
             FOLDNORM_CUDA_VERSION="${FOLDNORM_CUDA_VERSION}"
             FOLDNORM_CUDA_ARCHITECTURES="${FOLDNORM_CUDA_BUILT_FOR}"
             FOLDNORM_WHY_NO_CUDA="${FOLDNORM_WHY_NO_CUDA}")

if(FOLDNORM_CUDA_VERSION)
  target_sources(foldnorm PRIVATE ${cuda_kernels})
  target_link_libraries(foldnorm PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(foldnorm PRIVATE src/common/cuda/absent.cpp)
  target_compile_definitions(foldnorm PRIVATE FOLDNORM_CPU_ONLY)
endif()
# CUDA's runtime is linked in and kept private, so the library loads beside any other version of it.
target_link_options(foldnorm PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

include(cmake/Install.cmake)

if(FOLDNORM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
