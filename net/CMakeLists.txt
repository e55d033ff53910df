pkg_check_modules(openssl REQUIRED IMPORTED_TARGET openssl>=3)

add_library(tw_net STATIC
  address.c connect.c credentials.c frame.c listen.c loop.c probe.c runtime.c socket.c stream.c)
target_link_libraries(tw_net PUBLIC tw_base PRIVATE PkgConfig::grpc PkgConfig::openssl)
