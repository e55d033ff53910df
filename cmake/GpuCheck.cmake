# The build behind `make gpu-check`: only the parts that need no library but CUDA.
if(NOT TW_HAVE_CUDA)
  message(FATAL_ERROR "The GPU check needs nvcc from CUDA 12 or later: put it on PATH, or set CUDACXX")
endif()
find_package(Threads REQUIRED)

# The conformance cases share a folder with tests that need cmocka.
function(tw_add_test)
endfunction()

enable_testing()
foreach(part base kernels worker/node tests/kernels tests/gpu)
  add_subdirectory(${part})
endforeach()
