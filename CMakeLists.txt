cmake_minimum_required(VERSION 3.25)
project(bitroof VERSION 0.3.0 LANGUAGES CXX)

option(BITROOF_CUDA "Build the CUDA backend if nvcc is found" ON)
option(BITROOF_RELEASE_GPUS "Build for every supported GPU, and not just this machine's" OFF)
option(BITROOF_TORCH "Build the PyTorch binding" OFF)
option(BITROOF_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
if(MSVC)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:/utf-8;/bigobj;/Zc:preprocessor;/Zc:__cplusplus>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/utf-8,/bigobj,/Zc:preprocessor,/Zc:__cplusplus>")
elseif(MINGW)
  # GCC cannot align Windows' stack to more than 16 bytes, but spills wider vectors as if it had.
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>")
  add_compile_options(-Wno-format)  # which checks against an old printf, without %zu
  add_link_options(-static)  # so that no DLL of the compiler's is needed
endif()
if(WIN32)
  # The same names from every compiler, and all in one folder, where Windows looks for them.
  set(CMAKE_SHARED_LIBRARY_PREFIX_CXX "")
  set(CMAKE_SHARED_MODULE_PREFIX_CXX "")
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

include(GNUInstallDirs)
include(cmake/DetectCuda.cmake)

# Objects, so that the tests can reach the planner without the library exporting it.
add_library(bitroof_core OBJECT
  src/api/api.cpp
  src/api/checks.cpp
  src/api/quantize_weight.cpp
  src/api/activation_checks.cpp
  src/api/weight_checks.cpp
  src/format/codebook.cpp
  src/format/status.cpp
  src/plan/planner.cpp
  src/plan/staging.cpp
  src/plan/table.cpp
  src/plan/weight_slabs.cpp)
target_include_directories(bitroof_core PUBLIC include src)
target_compile_definitions(bitroof_core PRIVATE BITROOF_BUILDING)

add_subdirectory(src/cpu)
if(BITROOF_CUDA_ARCHITECTURES)
  add_subdirectory(src/cuda)
endif()
string(REPLACE ";" "," architecture_text "${BITROOF_CUDA_ARCHITECTURES}")
set_property(SOURCE src/api/api.cpp PROPERTY COMPILE_DEFINITIONS
  "BITROOF_CUDA_ARCHITECTURES=\"${architecture_text}\"")

add_library(bitroof SHARED)
target_link_libraries(bitroof PRIVATE bitroof_core)
target_include_directories(bitroof INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(bitroof PRIVATE
  "$<$<PLATFORM_ID:Linux>:LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map>")
add_library(bitroof::bitroof ALIAS bitroof)

add_subdirectory(src/hosts)
if(BITROOF_TORCH)
  add_subdirectory(src/torch)
else()
  include(cmake/Install.cmake)
endif()

if(BITROOF_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
  add_subdirectory(tests/package)
  if(BITROOF_CUDA_ARCHITECTURES AND LINUX)
    add_subdirectory(tests/emulator)
  endif()
endif()
