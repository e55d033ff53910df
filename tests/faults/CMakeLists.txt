# Tools for the tests in tests/integration.
add_executable(fault_driver driver.c)
target_link_libraries(fault_driver PRIVATE thinwire PkgConfig::zlib)

add_library(fault_trap MODULE trap.c)
target_link_libraries(fault_trap PRIVATE tw_proto)
set_target_properties(fault_trap PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
