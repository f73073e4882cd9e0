find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

add_executable(core_tests
  activations_test.cpp
  api_test.cpp
  elementwise_test.cpp
  fuzz_test.cpp
  kernel_fixture.cpp
  layouts_test.cpp
  linear_test.cpp
  planner_test.cpp
  quantize_weight_test.cpp
  quantized_test.cpp
  reference.cpp
  scalar_test.cpp)
target_link_libraries(core_tests PRIVATE bitroof_core GTest::gtest_main Threads::Threads)
if(BITROOF_CUDA_ARCHITECTURES)
  target_sources(core_tests PRIVATE cuda_planner_test.cpp)
  if(TARGET bitroof_wgmma)
    target_compile_definitions(core_tests PRIVATE BITROOF_WITH_WGMMA)
  endif()
endif()
# The core's objects are linked in, so on Windows their functions are not imports.
target_compile_definitions(core_tests PRIVATE BITROOF_BUILDING)
# Compiling these takes far longer than running them.
target_compile_options(core_tests PRIVATE "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O1>")
add_test(NAME core_tests COMMAND core_tests)

# The header must be plain C99, and the shared library usable through it alone.
enable_language(C)
add_executable(linear_example ${PROJECT_SOURCE_DIR}/examples/linear.c)
set_target_properties(linear_example PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_compile_options(linear_example PRIVATE
  "$<$<C_COMPILER_ID:GNU,Clang,AppleClang>:-Wall;-Wextra;-pedantic-errors>")
target_link_libraries(linear_example PRIVATE bitroof)
add_test(NAME linear_example COMMAND linear_example)
set_tests_properties(linear_example PROPERTIES
  PASS_REGULAR_EXPRESSION "y = 37.5 107.5\n"
  ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:$<TARGET_FILE_DIR:bitroof>")
