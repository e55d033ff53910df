# The libraries that thinwire links, as imported targets.
find_package(Threads REQUIRED)

# tw_require(NAME MODULE PACKAGE): defines PkgConfig::NAME, or notes the Debian package to install.
macro(tw_require name module package)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${name} IMPORTED_TARGET ${module})
  endif()
  if(NOT ${name}_FOUND)
    list(APPEND missing ${package})
  endif()
endmacro()

find_package(PkgConfig)
if(NOT PKG_CONFIG_FOUND)
  list(APPEND missing pkg-config)
endif()
tw_require(grpc grpc libgrpc-dev)
tw_require(jansson jansson libjansson-dev)
tw_require(microhttpd libmicrohttpd>=0.9.71 libmicrohttpd-dev)
tw_require(openblas openblas libopenblas-dev)
tw_require(openssl openssl>=3 libssl-dev)
tw_require(protobuf_c libprotobuf-c libprotobuf-c-dev)
tw_require(xxhash libxxhash libxxhash-dev)
tw_require(zlib zlib zlib1g-dev)
find_program(PROTOC_C protoc-c)
if(NOT PROTOC_C)
  list(APPEND missing protobuf-c-compiler)
endif()
if(missing)
  list(JOIN missing " " missing)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR "Packages that thinwire needs are missing. On Debian or Ubuntu, run:\n"
                      " sudo apt-get install ${missing}\n")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Grpc.cmake)
