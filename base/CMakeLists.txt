add_library(tw_base STATIC
  arguments.c buffer.c error.c file.c lane.c log.c
  memory.c spec.c system.c team.c text.c thread.c)
target_link_libraries(tw_base PUBLIC Threads::Threads m)
