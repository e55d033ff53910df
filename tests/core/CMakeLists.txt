tw_add_test(test_blocks SOURCES test_blocks.c LIBRARIES tw_replica)
tw_add_test(test_large_files SOURCES test_large_files.c LIBRARIES tw_server)
tw_add_test(test_roster SOURCES test_roster.c LIBRARIES tw_server)
tw_add_test(test_api SOURCES test_api.c LIBRARIES thinwire)
