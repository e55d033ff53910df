# A project of its own, which builds train.c against an installed thinwire.
cmake_minimum_required(VERSION 3.22)
project(thinwire_example LANGUAGES C)

find_package(thinwire 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE thinwire::thinwire)
