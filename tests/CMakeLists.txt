add_test(NAME InstalledPackage
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/project/installed.cmake)

set(FOLDNORM_GTEST_REPOSITORY https://github.com/google/googletest.git CACHE STRING
    "Where to fetch GoogleTest if it is not installed")
set(fetched ${CMAKE_BINARY_DIR}/googletest)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  # Not FetchContent, which cannot go on without a network.
  if(NOT EXISTS ${fetched}/CMakeLists.txt)
    file(REMOVE_RECURSE ${fetched})
    execute_process(COMMAND git clone --quiet --depth 1 --branch v1.15.2
                            ${FOLDNORM_GTEST_REPOSITORY} ${fetched} TIMEOUT 60 ERROR_QUIET)
  endif()
  if(NOT EXISTS ${fetched}/CMakeLists.txt)
    set(why "GoogleTest is not installed and could not be fetched; install libgtest-dev")
    if(FOLDNORM_STRICT)
      message(FATAL_ERROR ${why})
    endif()
    message(WARNING "foldnorm: skipping the C++ tests. ${why}")
    add_test(NAME "all (${why})" COMMAND ${CMAKE_COMMAND} -E false)
    set_tests_properties("all (${why})" PROPERTIES SKIP_RETURN_CODE 1)
    return()
  endif()
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${fetched} googletest EXCLUDE_FROM_ALL SYSTEM)
  if(NOT TARGET GTest::gtest_main)
    add_library(GTest::gtest_main ALIAS gtest_main)
  endif()
endif()

file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
if(NOT FOLDNORM_CUDA_VERSION)
  list(FILTER sources EXCLUDE REGEX "/cuda_test.cpp$")
endif()
add_executable(foldnorm_tests ${sources})
target_include_directories(foldnorm_tests PRIVATE .)
target_link_libraries(foldnorm_tests PRIVATE foldnorm foldnorm_plan GTest::gtest_main)
if(FOLDNORM_CUDA_VERSION)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(foldnorm_tests PRIVATE CUDA::cudart_static)
endif()

include(GoogleTest)
gtest_discover_tests(foldnorm_tests DISCOVERY_MODE PRE_TEST)
