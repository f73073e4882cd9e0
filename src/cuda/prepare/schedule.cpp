// Chooses among the kernels that prepare x, and launches it.
#include <bit>

#include "cuda/cost.h"
#include "cuda/kernels.h"
#include "cuda/prepare/layout.h"

namespace bitroof::cuda {
namespace preparing {
namespace {

constexpr int kWarp = 32;
// What the gathering kernel declares for itself.
constexpr int kStaticSharedBytes = 8 << 10;

struct Choice {
  Entry* entry;
  LaunchShape shape;  // without its blocks
  int pieces;
  int blocks_per_row;
  int64_t most_blocks = INT32_MAX;
  double share_of_bandwidth;
};

Output output_of(const Preparation& p) {
  if (!is_quantized(p.out)) return Output::kFloats;
  return is_orbit(p.steps.activations) ? Output::kLevels : Output::kScaled;
}

int block_of(const Transform& t) {
  return t.rotation == BITROOF_ROTATION_NONE ? 1 : static_cast<int>(t.block);
}

int threads_for(int64_t values, int length) {
  return static_cast<int>(round_up<int64_t>(ceil_div<int64_t>(values, length), kWarp));
}

Choice choose_general(const Preparation& p) {
  constexpr int kLeastThreads = BITROOF_MAX_CONVROT_BLOCK / kGeneralLength;
  const Output output = output_of(p);
  const int64_t together = output == Output::kFloats ? block_of(p.steps.transform) : p.out.cols;
  const auto threads = static_cast<int>(std::clamp<uint64_t>(
      std::bit_ceil(static_cast<uint64_t>(ceil_div<int64_t>(together, kGeneralLength))),
      kLeastThreads, kGeneralThreads));
  const auto pieces = static_cast<int>(ceil_div<int64_t>(p.out.cols, threads * kGeneralLength));
  return {.entry = &general_entry(output),
          .shape = {.threads = threads},
          .pieces = pieces,
          .blocks_per_row = output == Output::kFloats ? pieces : 1,
          .share_of_bandwidth = 0.2};
}

std::optional<Choice> choose_plain(const Preparation& p, const Device& device) {
  constexpr int kFloatThreads = 128;
  const Transform& t = p.steps.transform;
  const Output output = output_of(p);
  if (t.gather.data != nullptr || t.column_scale.data != nullptr ||
      block_of(t) > kPlainLargestBlock || output == Output::kLevels)
    return std::nullopt;
  // One run a thread finishes a row sooner, and two keep more bytes in flight.
  const int runs = p.x.rows > 2 * int64_t{device.processors} ||
                           p.out.cols > int64_t{kPlainThreads} * kPlainLength
                       ? 2
                       : 1;
  const int whole_row = threads_for(p.out.cols, runs * kPlainLength);
  const int pieces = output == Output::kFloats ? ceil_div(whole_row, kFloatThreads) : 1;
  const int threads = round_up(ceil_div(whole_row, pieces), kWarp);
  if (threads > kPlainThreads) return std::nullopt;
  return Choice{.entry = &plain_entry(output, runs),
                .shape = {.threads = threads},
                .pieces = pieces,
                .blocks_per_row = pieces,
                .share_of_bandwidth = 0.85};
}

std::optional<Choice> choose_gather(const Preparation& p, const Device& device) {
  const Transform& t = p.steps.transform;
  const auto is_strided = [](const Vector& vector) {
    return vector.data != nullptr && vector.stride != 1;
  };
  if (t.rotation == BITROOF_ROTATION_CONVROT || is_strided(t.gather) ||
      is_strided(t.column_scale) ||
      p.out.cols > int64_t{gather_threads(device.architecture)} * kGatherLength)
    return std::nullopt;
  // A few rows are done sooner in pieces, as the general kernel takes them if they stay floats.
  constexpr int64_t kLongestPiece = kGeneralThreads * kGeneralLength;
  if (!is_quantized(p.out) && block_of(t) < kLongestPiece &&
      p.x.rows * p.out.cols <= device.processors * kLongestPiece)
    return std::nullopt;
  const int threads = threads_for(p.out.cols, kGatherLength);
  const auto halves = static_cast<int>(p.x.cols / p.out.cols);
  const int shared_bytes =
      halves * kZeroBytes + 2 * static_cast<int>(p.x.cols) + 4 * kRunPitch * threads;
  if (shared_bytes + kStaticSharedBytes > device.block_shared_bytes) return std::nullopt;
  const int resident = std::clamp(
      device.processor_shared_bytes / (shared_bytes + kStaticSharedBytes + kReservedSharedBytes), 1,
      gather_threads(device.architecture) / threads);
  // Few blocks should spread over all processors.
  constexpr int kMostPadded = 4;  // beyond which the padding for that would crowd one out
  const auto even_share = ceil_div<int64_t>(p.x.rows, device.processors);
  const bool spreads = even_share < resident && even_share <= kMostPadded;
  return Choice{.entry = &gather_entry(output_of(p)),
                .shape = {.threads = threads,
                          .shared_bytes = shared_bytes,
                          .resident = spreads ? static_cast<int>(even_share) : 0},
                .pieces = 1,
                .blocks_per_row = 1,
                .most_blocks = int64_t{resident} * device.processors,
                .share_of_bandwidth = 0.55};
}

Choice choose(const Preparation& p, const Device& device) {
  const bool is_aligned = dtype_bytes(p.x.dtype) == 2 && p.out.dtype != BITROOF_F32 &&
                          p.out.cols % 8 == 0 && has_aligned_rows(p.x, 16) &&
                          has_aligned_rows(p.out, 16);
  if (is_aligned) {
    if (const auto plain = choose_plain(p, device)) return *plain;
    if (const auto gather = choose_gather(p, device)) return *gather;
  }
  return choose_general(p);
}

}  // namespace
}  // namespace preparing

double prepare_cost_us(const Preparation& p, const Device& device) {
  const int64_t row_bytes =
      p.x.cols * dtype_bytes(p.x.dtype) + p.out.cols * dtype_bytes(p.out.dtype);
  return 2 + static_cast<double>(p.x.rows) * static_cast<double>(row_bytes) /
                 (preparing::choose(p, device).share_of_bandwidth * device.bytes_per_us);
}

Status prepare(const Preparation& p, const Device& device, const Context& context) {
  using namespace preparing;
  Choice choice = choose(p, device);
  const int block = block_of(p.steps.transform);
  const Layout layout{block, static_cast<float>(1 / std::sqrt(block)), choice.pieces};
  static constexpr Surrogates kUnused{};
  const bool is_built_in = is_orbit(p.steps.activations) && p.steps.levels.data == nullptr;
  const Surrogates& built_in =
      is_built_in ? surrogates_for(p.out.cols, p.steps.activations) : kUnused;
  const int64_t rows_per_launch = INT32_MAX / choice.blocks_per_row;
  for (int64_t first = 0; first < p.x.rows; first += rows_per_launch) {
    const int64_t rows = std::min(rows_per_launch, p.x.rows - first);
    Preparation slice{p.steps, row_slice(p.x, first, rows), row_slice(p.out, first, rows), p.scale};
    if (is_quantized(p.out))
      slice.scale.data = static_cast<float*>(p.scale.data) + first * p.scale.stride;
    choice.shape.blocks = std::min(rows * choice.blocks_per_row, choice.most_blocks);
    BITROOF_TRY(launch(*choice.entry, choice.shape, device, context, slice, layout, built_in));
  }
  return BITROOF_OK;
}

}  // namespace bitroof::cuda
