# Finds nvcc, sets TW_HAVE_CUDA, and says how CUDA plugins are built.
option(THINWIRE_CUDA "Build the CUDA plugins if nvcc is found" ON)

set(TW_HAVE_CUDA OFF)
# Sanitizers cannot see into kernels; a sanitized build tests them on the emulator.
if(THINWIRE_CUDA AND NOT THINWIRE_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # Unless the user names architectures, all come from one PTX text, which newer GPUs compile.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES OFF)
      set(cuda_targets --gpu-architecture=compute_75 --gpu-code=sm_75,sm_80,sm_90,compute_75)
    endif()
    enable_language(CUDA)
    find_package(CUDAToolkit 12.0)
    set(TW_HAVE_CUDA ${CUDAToolkit_FOUND})
  endif()
endif()
message(STATUS "CUDA plugins: ${TW_HAVE_CUDA}")

# Equal bits with the CPU need IEEE arithmetic that is never fused behind the source's back.
set(TW_NVCC_ARITHMETIC --fmad=false --ftz=false --prec-div=true --prec-sqrt=true)
set(TW_NVCC_NO_SPILLS -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)

# tw_add_cuda_plugin(NAME source...): a module with its own copy of the CUDA runtime, so that it
# loads without a driver and beside any other runtime. It exports only what is marked TW_API.
function(tw_add_cuda_plugin name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  set(flags ${cuda_targets} ${TW_NVCC_ARITHMETIC} ${TW_NVCC_NO_SPILLS} -Xcompiler=-Wall,-Wextra
      $<$<BOOL:${THINWIRE_WERROR}>:--Werror=all-warnings>)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${name} PRIVATE tw_base CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE LINKER:--exclude-libs=ALL LINKER:--no-undefined)
endfunction()
