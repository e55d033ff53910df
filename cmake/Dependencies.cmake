# The libraries that thinwire links, as imported targets.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)

pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc)
pkg_check_modules(protobuf_c REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71)
find_program(PROTOC_C protoc-c REQUIRED)
