find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

add_executable(core_tests
  elementwise_test.cpp
  linear_test.cpp
  reference.cpp)
target_link_libraries(core_tests PRIVATE bitroof_core GTest::gtest_main Threads::Threads)
# The core's objects are linked in, so on Windows their functions are not imports.
target_compile_definitions(core_tests PRIVATE BITROOF_BUILDING)
# Compiling these takes far longer than running them.
target_compile_options(core_tests PRIVATE "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O1>")
add_test(NAME core_tests COMMAND core_tests)
