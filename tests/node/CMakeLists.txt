add_library(tw_test_members STATIC members.c)
target_link_libraries(tw_test_members PUBLIC tw_node PkgConfig::cmocka)

tw_add_test(test_node_collectives SOURCES test_collectives.c collectives.c LIBRARIES tw_test_members)
tw_add_test(test_node_faults SOURCES test_faults.c LIBRARIES tw_test_members)
