# The emulated plugin loads this, so a later dlopen("libnccl.so.2") finds it and no real NCCL.
add_library(tw_emulated_nccl SHARED nccl.c)
target_link_libraries(tw_emulated_nccl PRIVATE tw_emulator)
set_target_properties(tw_emulated_nccl PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${TW_EMULATED})
target_link_options(tw_emulated_nccl INTERFACE LINKER:--no-as-needed)
target_link_libraries(tw_emulated_cuda PRIVATE tw_emulated_nccl)
