# Each file in isa/ names its own instruction set, and is empty on other processors.
set(isa_sources
  isa/portable.cpp
  isa/avx2.cpp isa/avx2_dot.cpp isa/avx_vnni_dot.cpp
  isa/avx512.cpp isa/avx512_bf16.cpp isa/avx512_vnni_dot.cpp
  isa/neon.cpp isa/neon_dot.cpp)
target_sources(bitroof_core PRIVATE
  backend.cpp codes.cpp features.cpp levels.cpp schedule.cpp ${isa_sources})
target_sources(bitroof_core PRIVATE any_layout.cpp)

# The kernels say where they want a fused multiply-add; dequantize must round twice.
set_source_files_properties(${isa_sources} any_layout.cpp TARGET_DIRECTORY bitroof_core PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-ffp-contract=off>")
# Otherwise the speed of the many-row loop moves by 2% with its address.
set_property(SOURCE ${isa_sources} TARGET_DIRECTORY bitroof_core APPEND PROPERTY
  COMPILE_OPTIONS "$<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:-falign-loops=64>")
