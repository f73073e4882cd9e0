target_sources(bitroof_core PRIVATE any_layout.cu bf16.cu f16.cu schedule.cpp)
