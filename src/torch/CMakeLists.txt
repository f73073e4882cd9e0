# Only torch's stable C interface is used, so one binary serves every Python and torch from 2.10 on.
# find_package(Torch) is avoided because it demands a CUDA toolkit whenever torch has CUDA.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root
  OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_QUIET)
if(NOT torch_root)
  message(FATAL_ERROR "BITROOF_TORCH needs torch 2.10 or later in ${Python_EXECUTABLE}")
endif()
file(TO_CMAKE_PATH "${torch_root}" torch_root)
# Not cached: pip's isolated builds put torch in a new folder each time.
find_library(torch_cpu_library torch_cpu PATHS "${torch_root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(bitroof_torch MODULE context.cpp describe.cpp ops.cpp quantize_weight.cpp tensor.cpp)
target_include_directories(bitroof_torch SYSTEM PRIVATE "${torch_root}/include")
target_include_directories(bitroof_torch PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(bitroof_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(bitroof_torch PRIVATE bitroof "${torch_cpu_library}" ${CMAKE_DL_LIBS})
# torch_cpu needs no search path: Python has loaded it before this library.
set_target_properties(bitroof_torch PROPERTIES INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")

add_dependencies(bitroof_torch wangp_int8)  # so that this one target is all that the package needs

install(TARGETS bitroof bitroof_torch
  LIBRARY DESTINATION bitroof/lib
  RUNTIME DESTINATION bitroof/lib
  ARCHIVE DESTINATION bitroof/lib EXCLUDE_FROM_ALL COMPONENT import_libraries)
