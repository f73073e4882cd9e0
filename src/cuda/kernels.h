// The parts of the CUDA backend, as its table sees them.
#pragma once

#include "cuda/launch.h"

namespace bitroof::cuda {

// Turing's have no bf16.
inline bool has_tensor_cores(const Device& device, int32_t dtype) {
  return dtype == BITROOF_F16 || (dtype == BITROOF_BF16 && device.architecture >= 80);
}

Status describe(const Context& context, Device& device);

std::optional<Schedule> schedule_general(const Problem&, const Device&, int64_t scratch_limit);
Status run_general(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_fma(const Problem&, const Device&, int64_t scratch_limit);
Status run_fma(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_gemv(const Problem&, const Device&, int64_t scratch_limit);
Status run_gemv(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_few_rows(const Problem&, const Device&, int64_t scratch_limit);
Status run_few_rows(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_many_rows(const Problem&, const Device&, int64_t scratch_limit);
Status run_many_rows(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_wgmma(const Problem&, const Device&, int64_t scratch_limit);
Status run_wgmma(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_wgmma_8bit(const Problem&, const Device&, int64_t scratch_limit);

std::optional<Schedule> schedule_widened(const Problem&, const Device&, int64_t scratch_limit);
Status run_widened(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_folded(const Problem&, const Device&, int64_t scratch_limit);
Status run_folded(const Problem&, const Schedule&, const Device&, const Context&);

std::optional<Schedule> schedule_expanded(const Problem&, const Device&, int64_t scratch_limit);
Status run_expanded(const Problem&, const Schedule&, const Device&, const Context&);

// y = bias + the sum of `count` contiguous M × N matrices, of under 2^30 elements in all.
Status add_parts(const Problem&, const float* parts, int count, const Device&, const Context&);

// The sum of each row of int8 x, which has under 2^32 rows, aligned to 16 bytes.
Status sum_rows(const Matrix& x, float* sums, const Device&, const Context&);

Status prepare(const Preparation&, const Device&, const Context&);
double prepare_cost_us(const Preparation&, const Device&);

Status align_codes(const Weight&, void* out, int64_t row_stride_bits, const Device&,
                   const Context&);

Status dequantize(const Weight&, const Matrix& out, const Device&, const Context&);

// Any kernel shows which of the compiled architectures a device runs; this is a small one.
Entry& dequantize_entry();

}  // namespace bitroof::cuda
