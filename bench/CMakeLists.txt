add_executable(bench-kernels kernels.c kernels_floor.c kernels_model.c)
target_link_libraries(bench-kernels PRIVATE tw_kernels)

add_executable(bench-net net.c)
target_link_libraries(bench-net PRIVATE tw_net)

add_executable(bench-delay delay.c)
target_link_libraries(bench-delay PRIVATE tw_base)

add_executable(bench-crowd crowd.c)
target_link_libraries(bench-crowd PRIVATE thinwire tw_base)

# What `make bench` runs.
add_custom_target(bench-programs)
add_dependencies(bench-programs bench-crowd bench-delay bench-kernels bench-net thinwire-cli
                 thinwire-server thinwire-worker)
