add_library(net_rig STATIC rig.c)
target_link_libraries(net_rig PUBLIC tw_net PkgConfig::cmocka)

tw_add_test(test_net_address SOURCES test_address.c LIBRARIES tw_net)
tw_add_test(test_net_frame SOURCES test_frame.c LIBRARIES tw_net tw_proto)
tw_add_test(test_net_streams SOURCES test_streams.c LIBRARIES net_rig)
tw_add_test(test_net_silence SOURCES test_silence.c LIBRARIES net_rig)
tw_add_test(test_net_security SOURCES test_security.c LIBRARIES net_rig)
target_compile_definitions(test_net_security
  PRIVATE MAKE_CERTIFICATES="${CMAKE_CURRENT_SOURCE_DIR}/make-certificates")

# One end of the script slow-link.
add_executable(net_flood flood.c)
target_link_libraries(net_flood PRIVATE net_rig)
