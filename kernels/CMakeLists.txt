add_library(tw_kernels STATIC cuda_loader.c optimizer.c)
target_link_libraries(tw_kernels PUBLIC tw_base ${CMAKE_DL_LIBS})

add_subdirectory(cuda)
