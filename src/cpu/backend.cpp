// The CPU's rows of the kernel table: each kernel, for each instruction set.
#include "cpu/backend.h"

#include <array>

#include "cpu/any_layout.h"
#include "cpu/features.h"
#include "cpu/schedule.h"
#include "cpu/tasks.h"

namespace bitroof::cpu {
namespace {

Status describe(const Context& context, Device& device) {
  device = {};
  device.processors = context.parallel_for != nullptr ? std::max(context.threads, 1) : 1;
  device.cpu_features = host_features();
  return BITROOF_OK;
}

const Isa& widest_isa([[maybe_unused]] const Device& device) {
#if defined(BITROOF_X86)
  if ((device.cpu_features & kAvx512) != 0) return kAvx512Isa;
  if ((device.cpu_features & kAvx2) != 0) return kAvx2Isa;
#elif defined(BITROOF_ARM)
  if ((device.cpu_features & kNeon) != 0) return kNeonIsa;
#endif
  return kPortableIsa;
}

Status prepare(const Preparation& preparation, const Device& device, const Context& context) {
  const int workers = workers_for(prepare_cost_us(preparation, device), device);
  widest_isa(device).prepare(preparation, workers, context);
  return BITROOF_OK;
}

Status dequantize(const Weight& w, const Matrix& out, const Device& device,
                  const Context& context) {
  if (!is_in_rows(w)) return dequantize_any_layout(w, out, device, context);
  widest_isa(device).dequantize(w, out, workers_for(dequantize_cost_us(w), device), context);
  return BITROOF_OK;
}

template <const Isa& kIsa, auto kSchedule, RunKernel Isa::* kRun>
constexpr Kernel row(const char* name) {
  return {name,
          [](const Problem& problem, const Device& device, int64_t scratch_limit) {
            return kSchedule(kIsa, problem, device, scratch_limit);
          },
          [](const Problem& problem, const Schedule& schedule, const Device& device,
             const Context& context) { return (kIsa.*kRun)(problem, schedule, device, context); }};
}

constexpr std::array kKernels{
    row<kPortableIsa, schedule_general, &Isa::general>("cpu_general_portable"),
    row<kPortableIsa, schedule_few_rows, &Isa::few_rows>("cpu_few_rows_portable"),
    row<kPortableIsa, schedule_many_rows, &Isa::many_rows>("cpu_many_rows_portable"),
#if defined(BITROOF_X86)
    row<kAvx2Isa, schedule_general, &Isa::general>("cpu_general_avx2"),
    row<kAvx2Isa, schedule_few_rows, &Isa::few_rows>("cpu_few_rows_avx2"),
    row<kAvx2Isa, schedule_many_rows, &Isa::many_rows>("cpu_many_rows_avx2"),
    row<kAvx512Isa, schedule_general, &Isa::general>("cpu_general_avx512"),
    row<kAvx512Isa, schedule_few_rows, &Isa::few_rows>("cpu_few_rows_avx512"),
    row<kAvx512Isa, schedule_many_rows, &Isa::many_rows>("cpu_many_rows_avx512"),
    row<kAvx512Bf16Isa, schedule_many_rows, &Isa::many_rows>("cpu_many_rows_avx512_bf16"),
    row<kAvx2DotIsa, schedule_int8_few_rows, &Isa::few_rows>("cpu_int8_few_rows_avx2"),
    row<kAvx2DotIsa, schedule_int8_many_rows, &Isa::many_rows>("cpu_int8_many_rows_avx2"),
    row<kAvxVnniIsa, schedule_int8_few_rows, &Isa::few_rows>("cpu_int8_few_rows_avx_vnni"),
    row<kAvxVnniIsa, schedule_int8_many_rows, &Isa::many_rows>("cpu_int8_many_rows_avx_vnni"),
    row<kAvx512VnniIsa, schedule_int8_few_rows, &Isa::few_rows>("cpu_int8_few_rows_avx512_vnni"),
    row<kAvx512VnniIsa, schedule_int8_many_rows, &Isa::many_rows>("cpu_int8_many_rows_avx512_vnni"),
#elif defined(BITROOF_ARM)
    row<kNeonIsa, schedule_general, &Isa::general>("cpu_general_neon"),
    row<kNeonIsa, schedule_few_rows, &Isa::few_rows>("cpu_few_rows_neon"),
    row<kNeonIsa, schedule_many_rows, &Isa::many_rows>("cpu_many_rows_neon"),
#endif
#if defined(BITROOF_ARM_DOT)
    row<kNeonDotIsa, schedule_int8_few_rows, &Isa::few_rows>("cpu_int8_few_rows_neon_dot"),
    row<kNeonDotIsa, schedule_int8_many_rows, &Isa::many_rows>("cpu_int8_many_rows_neon_dot"),
#endif
    Kernel{"any_layout_cpu", schedule_any_layout, run_any_layout, false},
};

}  // namespace

const Backend& backend() {
  static constexpr Backend kBackend{kKernels,        describe,   prepare,
                                    prepare_cost_us, dequantize, kSlabCopier};
  return kBackend;
}

void quantize_weight(const Matrix& dense, const Weight& w, const Device& device,
                     const Context& context) {
  constexpr double kTimesDequantize = 10;
  const int workers = workers_for(kTimesDequantize * dequantize_cost_us(w), device);
  widest_isa(device).quantize_weight(dense, w, workers, context);
}

}  // namespace bitroof::cpu
