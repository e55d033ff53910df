add_library(tw_node STATIC board.c call.c gpu.c meeting.c node.c shm.c)
target_link_libraries(tw_node PUBLIC tw_base ${CMAKE_DL_LIBS})
