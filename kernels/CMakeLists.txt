add_library(tw_kernels STATIC optimizer.c)
target_link_libraries(tw_kernels PUBLIC tw_base)
