add_library(net_rig STATIC rig.c)
target_link_libraries(net_rig PUBLIC tw_net PkgConfig::cmocka)

tw_add_test(test_net_streams SOURCES test_streams.c LIBRARIES net_rig)
