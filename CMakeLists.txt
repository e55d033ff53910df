cmake_minimum_required(VERSION 3.22)
project(thinwire VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Data-parallel training over slow networks")

option(THINWIRE_TESTS "Build the tests and benchmarks" ON)
option(THINWIRE_WERROR "Treat warnings as errors" OFF)
option(THINWIRE_GPU_CHECK_ONLY "Build only gpu_check, which needs no library but CUDA" OFF)
set(THINWIRE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
if(THINWIRE_GPU_CHECK_ONLY)
  include(cmake/GpuCheck.cmake)
  return()
endif()
include(cmake/Dependencies.cmake)

foreach(part base kernels proto replica net server worker cli)
  add_subdirectory(${part})
endforeach()
include(cmake/Install.cmake)

if(THINWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
