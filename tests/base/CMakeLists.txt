foreach(topic text memory threads)
  tw_add_test(test_base_${topic} SOURCES test_${topic}.c LIBRARIES tw_base)
endforeach()
