# The emulator builds the same files.
set(TW_WORKER_CUDA_SOURCES
  ${CMAKE_CURRENT_SOURCE_DIR}/backend.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/count.c CACHE INTERNAL "")

if(TW_HAVE_CUDA AND TARGET CUDA::cublas)
  tw_add_cuda_plugin(thinwire-worker-cuda ${TW_WORKER_CUDA_SOURCES})
  # It opens cuBLAS by name, and the toolkit's folder is often not among the system's.
  get_filename_component(cublas_folder ${CUDA_cublas_LIBRARY} DIRECTORY)
  set_target_properties(thinwire-worker-cuda PROPERTIES
    BUILD_RPATH ${cublas_folder} INSTALL_RPATH ${cublas_folder})
endif()
