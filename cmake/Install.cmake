# What a wheel holds, and what `cmake --install` gives a C++ user.

# The headers that foldnorm/similarity.cuh is made of. They are no interface of their own.
function(install_skeletons destination)
  install(DIRECTORY src/common src/tanimoto DESTINATION ${destination} ${ARGN}
          FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh" PATTERN cpu EXCLUDE)
endfunction()

if(SKBUILD)
  set(CMAKE_INSTALL_MESSAGE NEVER)
  # The library, and all that the PyTorch binding is later compiled from.
  install(TARGETS foldnorm LIBRARY DESTINATION foldnorm/_native)
  install(DIRECTORY include DESTINATION foldnorm/_native)
  install(DIRECTORY torch/ DESTINATION foldnorm/_native/binding)
  install_skeletons(foldnorm/_native/skeletons)
  set(when EXCLUDE_FROM_ALL)  # the rest only with --component cpp
endif()

set(skeletons ${CMAKE_INSTALL_INCLUDEDIR}/foldnorm/skeletons)
add_library(foldnorm_skeletons INTERFACE)
add_library(foldnorm::skeletons ALIAS foldnorm_skeletons)
set_target_properties(foldnorm_skeletons PROPERTIES EXPORT_NAME skeletons)
target_link_libraries(foldnorm_skeletons INTERFACE foldnorm)
target_include_directories(foldnorm_skeletons INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src> $<INSTALL_INTERFACE:${skeletons}>)
target_compile_options(foldnorm_skeletons INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/foldnorm)
write_basic_package_version_file(foldnormConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS foldnorm foldnorm_skeletons EXPORT foldnorm
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp ${when})
install(EXPORT foldnorm NAMESPACE foldnorm:: FILE foldnormConfig.cmake DESTINATION ${package}
        COMPONENT cpp ${when})
install(FILES ${PROJECT_BINARY_DIR}/foldnormConfigVersion.cmake DESTINATION ${package} COMPONENT cpp ${when})
install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} COMPONENT cpp ${when})
install_skeletons(${skeletons} COMPONENT cpp ${when})
