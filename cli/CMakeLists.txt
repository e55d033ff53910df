# The library has the target name "thinwire".
add_executable(thinwire-cli keeper.c launcher.c main.c run.c)
set_target_properties(thinwire-cli PROPERTIES OUTPUT_NAME thinwire)
target_link_libraries(thinwire-cli PRIVATE tw_base)
