# The CUDA plugin, built for the CPU against a stand-in runtime. It has the real plugin's name and
# lies in the build's emulated/ folder, so only programs in that folder find it.
set(TW_EMULATED ${PROJECT_BINARY_DIR}/emulated CACHE INTERNAL "")

add_library(tw_emulator SHARED devices.c memory.c streams.c threads.c)
target_include_directories(tw_emulator BEFORE PUBLIC include)
target_compile_options(tw_emulator PRIVATE -fno-sanitize=all)
target_link_libraries(tw_emulator PRIVATE Threads::Threads m)
# It has the driver's name, so that the plugin's dlopen("libcuda.so.1") finds it already loaded.
set_target_properties(tw_emulator PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${TW_EMULATED})

add_library(tw_emulated_cublas SHARED cublas.c)
target_link_libraries(tw_emulated_cublas PRIVATE tw_emulator)
set_target_properties(tw_emulated_cublas PROPERTIES
  OUTPUT_NAME cublas SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${TW_EMULATED})

# Without the instruction, each fmaf() is a call, and kernels run three times slower.
include(CheckCSourceRuns)
check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"fma\"); }" TW_HOST_HAS_FMA)

# tw_add_emulated_plugin(TARGET NAME FOLDER source...), called where its target should live.
function(tw_add_emulated_plugin target name folder)
  add_library(${target} MODULE ${ARGN})
  set(kernels ${ARGN})
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder}
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  set(flags -g1 -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-exceptions -Wall -Wextra
      $<$<BOOL:${TW_HOST_HAS_FMA}>:-mfma> $<$<BOOL:${THINWIRE_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  target_link_libraries(${target} PRIVATE tw_base tw_emulator ${CMAKE_DL_LIBS})
endfunction()

tw_add_emulated_plugin(tw_emulated_cuda thinwire_cuda ${TW_EMULATED} ${TW_CUDA_SOURCES})
add_subdirectory(nccl)
tw_add_emulated_plugin(tw_emulated_worker_cuda thinwire-worker-cuda ${TW_EMULATED}
  ${TW_WORKER_CUDA_SOURCES})
# Loaded with the plugin, so that its dlopen() by name finds this whatever the search path.
target_link_libraries(tw_emulated_worker_cuda PRIVATE tw_emulated_cublas)
target_link_options(tw_emulated_worker_cuda PRIVATE LINKER:--no-as-needed)
