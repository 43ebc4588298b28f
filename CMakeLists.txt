# Lets a CMake project take Tutti in with FetchContent or add_subdirectory. SCons does the build.
cmake_minimum_required(VERSION 3.14)
project(tutti LANGUAGES C)

set(TUTTI_OPTIONS "" CACHE STRING "Options for SCons, as a list such as gpu_targets=none;werror=1")
set(TUTTI_OUT "${CMAKE_CURRENT_BINARY_DIR}/out" CACHE PATH "The output folder, which has the layout of an installation")

find_program(TUTTI_SCONS scons)
if(NOT TUTTI_SCONS)
  message(FATAL_ERROR "Tutti builds with SCons, which is not on the PATH. ${CMAKE_CURRENT_SOURCE_DIR}/tools/setup installs it.")
endif()

# The target always runs, since only SCons knows what is out of date. The prefix lets programs find the plugins.
add_custom_target(tutti-build ALL
  COMMAND "${TUTTI_SCONS}" -Q "CC=${CMAKE_C_COMPILER}" "out=${TUTTI_OUT}" "prefix=${TUTTI_OUT}" ${TUTTI_OPTIONS}
  BYPRODUCTS "${TUTTI_OUT}/lib/libtutti.a" "${TUTTI_OUT}/lib/libtutti-host.a"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

foreach(name tutti tutti-host)
  add_library(tutti::${name} STATIC IMPORTED GLOBAL)
  set_target_properties(tutti::${name} PROPERTIES
    IMPORTED_LOCATION "${TUTTI_OUT}/lib/lib${name}.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include"
    INTERFACE_LINK_LIBRARIES "m;dl;pthread")
  add_dependencies(tutti::${name} tutti-build)
endforeach()
