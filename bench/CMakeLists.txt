add_executable(bench-kernels kernels.c kernels_floor.c kernels_model.c)
target_link_libraries(bench-kernels PRIVATE tw_kernels)

add_executable(bench-net net.c)
target_link_libraries(bench-net PRIVATE tw_net)
