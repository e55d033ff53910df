# The library has the target name "thinwire".
add_executable(thinwire-cli command.c keeper.c launcher.c main.c run.c)
set_target_properties(thinwire-cli PROPERTIES OUTPUT_NAME thinwire)
target_compile_definitions(thinwire-cli PRIVATE TW_CLI_VERSION="${PROJECT_VERSION}")
target_link_libraries(thinwire-cli PRIVATE tw_base)
install(TARGETS thinwire-cli)
