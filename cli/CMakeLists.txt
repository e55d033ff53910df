# The library has the target name "thinwire".
add_executable(thinwire-cli
  delete.c export.c inquiry.c keeper.c launcher.c level.c main.c reshard.c run.c status.c stopped.c
  target.c)
set_target_properties(thinwire-cli PROPERTIES OUTPUT_NAME thinwire)
target_link_libraries(thinwire-cli PRIVATE tw_worker tw_server tw_net PkgConfig::jansson)
