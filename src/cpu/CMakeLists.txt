target_sources(bitroof_core PRIVATE backend.cpp)
