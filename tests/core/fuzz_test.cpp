// The C ABI's checks, against valid calls with a few numbers made wild. Each view then gets just
// the memory that it claims, between guard pages, filled with random bytes. A call must either be
// refused with nothing written, or stay inside that memory. Overflows show under UBSan.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>

#include "calls.h"

namespace bitroof::test {
namespace {

constexpr double kMostBytes = 1 << 20;
constexpr double kMostWork = 1 << 21;

int64_t wild_number(int64_t valid, Random& random) {
  const auto bits = static_cast<uint64_t>(valid);
  const int64_t power = int64_t{1} << random.between(0, 62);
  return random.pick<int64_t>({0, 1, -1, random.between(0, 10), random.between(0, 300),
                               static_cast<int64_t>(bits + 1), static_cast<int64_t>(bits - 1),
                               static_cast<int64_t>(bits * 2), valid / 2, power, power - 1, -power,
                               static_cast<int64_t>(bits + (uint64_t{1} << 32)), INT64_MAX,
                               INT64_MIN, INT32_MAX, BITROOF_MAX_FEATURES, BITROOF_MAX_ROWS});
}

// Every descriptor of the ABI, for one weight and one x.
class Call {
 public:
  explicit Call(Random& random) : random_(random) {
    const int64_t m = random.between(1, 9);
    const int64_t n = random.one_in(3) ? 64 : random.between(1, 20);
    const int64_t k = random.one_in(2) ? 64 * random.between(1, 2) : random.between(1, 70);
    // Only its numbers are kept, and whether each pointer is null.
    const TestWeight source = TestWeight::random(n, k, random);
    weight = source.describe();
    weight.layout = random.one_in(4) ? static_cast<int32_t>(random.between(1, 3)) : 0;
    if (weight.layout != BITROOF_LAYOUT_ROWS) weight.row_stride_bits = 0;
    describe_operands(m, source.is_fp8());
  }

  void spoil() {
    std::vector<std::function<void()>> changes;
    const auto numbers = [&]<class... Numbers>(Numbers&... fields) {
      (changes.emplace_back([&] { fields = static_cast<Numbers>(wild_number(fields, random_)); }),
       ...);
    };
    const auto pointer = [&](void*& data) {
      changes.emplace_back([&] { data = data == nullptr ? this : nullptr; });
    };
    for (bitroof_matrix* view : matrices()) {
      numbers(view->dtype, view->rows, view->cols, view->row_stride, view->col_stride);
      pointer(view->data);
    }
    for (bitroof_vector* view : vectors()) {
      numbers(view->dtype, view->length, view->stride);
      pointer(view->data);
    }
    for (bitroof_grid* grid : grids()) numbers(grid->group_rows, grid->group_cols);
    numbers(weight.n, weight.k, weight.code_bytes, weight.row_stride_bits, weight.bits,
            weight.code_type, weight.shift_is_zero_point, weight.layout, weight.transform.rotation,
            weight.transform.block, linear.input_act, linear.activations, quantize.input_act,
            quantize.activations, context.scratch_bytes, context.threads);
    // One number alone is nearly always refused for disagreeing with another.
    for (int copy = 0; copy < 8; ++copy) changes.emplace_back([&] { change_row_count(); });
    changes[random_.between(0, std::ssize(changes) - 1)]();
  }

  // False if the views claim too much, and then they must not be touched.
  bool allocate() {
    bool fits = true;
    const auto give = [&](void*& data, double bytes) {
      if (data == nullptr) return;
      fits = fits && bytes <= kMostBytes;
      const auto size = static_cast<int64_t>(bytes >= 0 && bytes <= kMostBytes ? bytes : 0);
      const Guarded& memory = buffers_.emplace_back(size, 0, random_.one_in(4));
      for (int64_t i = 0; i < size; i += 1 + size / 2048)
        memory.data()[i] = static_cast<uint8_t>(random_.between(0, 255));
      data = memory.data();
    };
    for (bitroof_matrix* view : matrices()) give(view->data, claimed_bytes(*view));
    for (bitroof_vector* view : vectors())
      give(view->data, claimed_bytes({nullptr, view->dtype, 1, view->length, 0, view->stride}));
    void* codes = this;
    give(codes, static_cast<double>(weight.code_bytes));
    weight.codes = codes;
    context.scratch = this;
    give(context.scratch, static_cast<double>(context.scratch_bytes));
    return fits && static_cast<double>(linear.x.rows) * (static_cast<double>(weight.n) + 1) *
                           static_cast<double>(weight.k) <=
                       kMostWork;
  }

  [[nodiscard]] std::string contents() const {
    std::string all;
    for (const Guarded& memory : buffers_) all.append(memory.data(), memory.data() + memory.size());
    return all;
  }

  [[nodiscard]] bool bands_are_intact() const {
    return std::ranges::all_of(buffers_, &Guarded::bands_are_intact);
  }

  bitroof_context context = cpu_context();
  bitroof_weight weight{};
  bitroof_linear_args linear{};
  bitroof_quantize_args quantize{};
  bitroof_matrix dense{};
  bitroof_matrix transformed{};

 private:
  static double claimed_bytes(const bitroof_matrix& view) {
    const bool is_typed = view.dtype >= BITROOF_F32 && view.dtype <= BITROOF_I32;
    if (!is_typed || view.rows <= 0 || view.cols <= 0) return 0;
    const auto span = [](int64_t count, int64_t stride) {
      return static_cast<double>(count - 1) * static_cast<double>(stride);
    };
    return (span(view.rows, view.row_stride) + span(view.cols, view.col_stride) + 1) *
           element_bytes(view.dtype);
  }

  void describe_operands(int64_t m, bool is_fp8) {
    const auto matrix = [&](int32_t dtype, int64_t rows, int64_t cols) {
      return bitroof_matrix{this, dtype, rows, cols, cols + random_.pick({0, 0, 3}), 1};
    };
    const int32_t mode = is_fp8                                   ? BITROOF_ACTIVATIONS_FP8
                         : weight.code_type == BITROOF_CODE_TABLE ? BITROOF_ACTIVATIONS_ORBIT3
                                                                  : BITROOF_ACTIVATIONS_INT8;
    const auto input_act = random_.pick({0, 0, 1, 2});
    quantize.size = sizeof(quantize);
    quantize.x = matrix(random_.float_dtype(), m, weight.k * std::max(input_act, 1));
    quantize.codes = matrix(is_fp8 ? BITROOF_E4M3 : BITROOF_I8, m, weight.k);
    quantize.scale = {this, BITROOF_F32, m, 1};
    quantize.input_act = input_act;
    quantize.activations = mode;
    if (mode == BITROOF_ACTIVATIONS_ORBIT3 && random_.one_in(2)) {
      quantize.boundaries = {this, BITROOF_F32, 7, 1};
      quantize.levels = {this, BITROOF_I8, 8, 1};
    }
    linear.size = sizeof(linear);
    linear.y = matrix(random_.float_dtype(), m, weight.n);
    linear.bias = {random_.one_in(2) ? this : nullptr, random_.float_dtype(), weight.n, 1};
    if (random_.one_in(4)) {
      linear.x = quantize.codes;
      linear.x_scale = quantize.scale;
    } else {
      linear.x = quantize.x;
      linear.input_act = input_act;
      linear.activations = random_.one_in(2) ? mode : 0;
    }
    if (random_.one_in(16)) {
      linear.lora_hidden = matrix(linear.y.dtype, m, 8);
      linear.lora_up = matrix(linear.y.dtype, weight.n, 8);
    }
    dense = matrix(random_.float_dtype(), weight.n, weight.k);
    transformed = matrix(random_.float_dtype(), m, quantize.x.cols);
    context.scratch_bytes = random_.pick({0, 1000, 1 << 14});
  }

  void change_row_count() {
    linear.x.rows = linear.y.rows = linear.x_scale.length = quantize.x.rows = quantize.codes.rows =
        quantize.scale.length = transformed.rows = wild_number(linear.x.rows, random_);
  }

  std::vector<bitroof_grid*> grids() {
    return {&weight.scale, &weight.shift, &weight.coarse_scale, &weight.coarse_shift};
  }
  std::vector<bitroof_matrix*> matrices() {
    std::vector all{&linear.x, &linear.y,    &quantize.x,         &quantize.codes,
                    &dense,    &transformed, &linear.lora_hidden, &linear.lora_up};
    for (bitroof_grid* grid : grids()) all.push_back(&grid->values);
    return all;
  }
  std::vector<bitroof_vector*> vectors() {
    return {&weight.table,    &weight.transform.gather, &weight.transform.column_scale,
            &linear.bias,     &linear.x_scale,          &quantize.scale,
            &quantize.levels, &quantize.boundaries};
  }

  Random& random_;
  std::deque<Guarded> buffers_;
};

struct Counts {
  int served = 0, refused = 0;
};

void expect_safe(const Call& call, Counts& counts, const std::function<bitroof_status()>& run) {
  const std::string before = call.contents();
  const bitroof_status status = run();
  ++(status == BITROOF_OK ? counts.served : counts.refused);
  if (status == BITROOF_OK) return;
  EXPECT_NE(status, BITROOF_DEVICE_ERROR);
  EXPECT_GT(std::strlen(bitroof_last_error()), 15U);
  EXPECT_TRUE(call.contents() == before) << "written before: " << bitroof_last_error();
}

// --gtest_repeat=N explores further.
TEST(Fuzz, WildCallsAreRefusedOrStayInTheirMemory) {
  constexpr int kCalls = 2500;
  static uint64_t seed = 0;
  const std::vector<std::string> kernels = cpu_kernel_names();
  Counts counts;
  for (int index = 0; index < kCalls && !HasFailure(); ++index, ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Call call(random);
    for (int64_t changes = random.between(0, 4); changes > 0; --changes) call.spoil();
    if (random.one_in(2))
      call.context.kernel = kernels[random.between(0, std::ssize(kernels) - 1)].c_str();
    const bool fits = call.allocate();
    const bitroof_context* context = &call.context;
    const bitroof_transform* transform = &call.weight.transform;

    bitroof_plan plan{sizeof(plan), nullptr, 0};
    const int64_t limit = call.context.scratch_bytes;
    const bitroof_status planned =
        bitroof_plan_linear(context, &call.weight, &call.linear, limit, &plan);
    if (planned == BITROOF_OK) {
      EXPECT_EQ(bitroof_validate(&call.weight, &call.linear), BITROOF_OK);
      EXPECT_TRUE(plan.scratch_bytes >= 0 && plan.scratch_bytes <= limit) << plan.scratch_bytes;
    }
    if (!fits) continue;
    expect_safe(call, counts, [&] { return bitroof_linear(context, &call.weight, &call.linear); });
    expect_safe(call, counts,
                [&] { return bitroof_dequantize(context, &call.weight, &call.dense); });
    expect_safe(call, counts,
                [&] { return bitroof_quantize_activations(context, transform, &call.quantize); });
    expect_safe(call, counts, [&] {
      return bitroof_apply_transform(context, transform, &call.quantize.x, &call.transformed);
    });
    EXPECT_TRUE(call.bands_are_intact());
  }
  EXPECT_GT(counts.served, kCalls);
  EXPECT_GT(counts.refused, kCalls / 2);
}

}  // namespace
}  // namespace bitroof::test
