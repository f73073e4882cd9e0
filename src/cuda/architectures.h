// What each generation of GPUs and drivers allows. Nothing here asks the driver.
#pragma once

#include "format/kernel.h"

namespace bitroof::cuda {

// Versions are CUDA's: 12080 is 12.8, and a driver's is the newest that it supports, or 0 if there
// is none.
Status check_driver(int driver_version, int runtime_version);
Status check_capability(int ordinal, int capability);
Status explain_missing_code(int ordinal, int capability, const char* built_for);
Status explain_old_compiler(int ordinal, int capability, int driver_version, int runtime_version);

// Sets the speeds that no attribute reports.
void describe_tensor_cores(int capability, Device& device);

// Takes from `device` what a GPU of this architecture lacks: context.plan_as.
Status restrict_to(int architecture, Device& device);

}  // namespace bitroof::cuda
