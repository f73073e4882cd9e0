// The operators of torch.ops.bitroof. bitroof/dispatch.py adds their portable, fake and autocast
// implementations, and bitroof/autograd.py their gradients.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "context.h"
#include "describe.h"
#include "errors.h"

namespace bitroof::binding {
namespace {

namespace stable = torch::stable::detail;

// Takes ownership of an operator's arguments, in order. Results then replace them on the stack.
class Stack {
 public:
  explicit Stack(StableIValue* values) : next_(values) {}

  template <typename T>
  T take() {
    return stable::to<T>(*next_++);
  }
  // Saturates, so that a wild number cannot wrap into a valid one.
  int32_t small_int() {
    return static_cast<int32_t>(std::clamp<int64_t>(take<int64_t>(), INT32_MIN, INT32_MAX));
  }
  Tensor output() { return Tensor(take<AtenTensorHandle>()); }
  Tensor tensor() { return output().aligned(); }
  Tensor optional_tensor() {
    return Tensor(take<std::optional<AtenTensorHandle>>().value_or(nullptr)).aligned();
  }
  WeightArguments weight() {
    return {take<std::string>(), tensor(),          tensor(),
            optional_tensor(),   optional_tensor(), optional_tensor(),
            optional_tensor(),   optional_tensor(), optional_tensor()};
  }
  TransformArguments transform() {
    return {optional_tensor(), optional_tensor(), small_int(), take<int64_t>()};
  }

 private:
  StableIValue* next_;
};

// The arguments that linear, linear_out, plan and check_linear share, in their order.
struct CallArguments {
  Tensor x, bias;
  std::optional<int32_t> out_dtype;
  std::optional<int64_t> scratch_limit;
  WeightArguments weight;
  int32_t activations = BITROOF_ACTIVATIONS_FLOAT;
  int32_t input_act = BITROOF_INPUT_ACT_NONE;
  Tensor x_scale;
};

CallArguments take_call(Stack& stack) {
  return {stack.tensor(),
          stack.optional_tensor(),
          stack.take<std::optional<int32_t>>(),
          stack.take<std::optional<int64_t>>(),
          stack.weight(),
          stack.small_int(),
          stack.small_int(),
          stack.optional_tensor()};
}

class Call {
 public:
  explicit Call(CallArguments&& given)
      : given_(std::move(given)),
        device_(given_.weight.codes.device()),
        weight_(describe_weight(given_.weight)) {
    args_.size = sizeof(args_);
    args_.activations = given_.activations;
    args_.input_act = given_.input_act;
    if (scratch_limit() < 0) {
      fail("ValueError", "scratch_limit must not be negative, got ", scratch_limit());
    }
    if (given_.x_scale) {
      args_.x = describe_row_codes(given_.x, device_);
      args_.x_scale = describe_row_scales(given_.x_scale, given_.x.leading_sizes(), device_);
    } else {
      args_.x = describe_input(given_.x, device_);
    }
    args_.bias = describe_bias(given_.bias, device_);
    args_.y = describe_result(given_.x.leading_sizes(), weight_.n, out_dtype());
  }

  void write_to(const Tensor& out) {
    args_.y = describe_out(out, given_.x.leading_sizes(), device_);
    if (given_.out_dtype && *given_.out_dtype != out.dtype()) {
      fail("TypeError", "out must have out_dtype, ", dtype_name(*given_.out_dtype), ", got ",
           dtype_name(out.dtype()));
    }
  }

  // False, with nothing changed, if no kernel adds hidden · upᵀ to this call.
  bool add_lora(Tensor& hidden, Tensor& up) {
    bitroof_linear_args args = args_;
    args.lora_hidden = describe_input(hidden, device_, "lora_hidden");
    args.lora_up = describe_input(up, device_, "lora_up");
    Context context(device_);
    bitroof_plan plan{sizeof(plan), nullptr, 0};
    if (bitroof_plan_linear(context.get(), &weight_, &args, scratch_limit(), &plan) ==
        BITROOF_UNSUPPORTED) {
      return false;
    }
    args_ = args;
    return true;
  }

  void validate() const { check(bitroof_validate(&weight_, &args_)); }

  [[nodiscard]] bitroof_plan plan() const {
    Context context(device_);
    return plan_in(context);
  }

  // Returns the result, unless write_to has given it a place.
  Tensor run(bool allocate) {
    Context context(device_);
    const bitroof_plan plan = plan_in(context);
    Tensor y;
    if (allocate) {
      y = Tensor::empty(given_.x.leading_sizes(), weight_.n, out_dtype(), device_);
      args_.y.data = y.mutable_data();
    }
    // Torch reuses memory in stream order, so the scratch may be freed before the kernel has run.
    Tensor scratch;
    if (plan.scratch_bytes > 0) {
      scratch = Tensor::empty({}, plan.scratch_bytes, aoti_torch_dtype_uint8(), device_);
      context.get()->scratch = scratch.mutable_data();
      context.get()->scratch_bytes = plan.scratch_bytes;
    } else {
      context.get()->kernel = plan.kernel;  // spares the core a second look at the other kernels
    }
    context.finish(bitroof_linear(context.get(), &weight_, &args_));
    return y;
  }

 private:
  bitroof_plan plan_in(Context& context) const {
    bitroof_plan plan{sizeof(plan), nullptr, 0};
    check(bitroof_plan_linear(context.get(), &weight_, &args_, scratch_limit(), &plan));
    return plan;
  }

  [[nodiscard]] int64_t scratch_limit() const {
    return given_.scratch_limit.value_or(BITROOF_DEFAULT_SCRATCH_LIMIT);
  }
  [[nodiscard]] int32_t out_dtype() const { return given_.out_dtype.value_or(given_.x.dtype()); }

  CallArguments given_;
  Device device_;
  bitroof_weight weight_;
  bitroof_linear_args args_{};
};

void linear(Stack stack, StableIValue* results) {
  results[0] = stable::from(Call(take_call(stack)).run(true).release());
}

// Each argument costs about 0.2 µs to cross the dispatcher, so the commonest call has a short form.
void plain_linear(Stack stack, StableIValue* results) {
  Call call({stack.tensor(), stack.optional_tensor(), {}, {}, stack.weight()});
  results[0] = stable::from(call.run(true).release());
}

void linear_out(Stack stack, StableIValue* /*results*/) {
  const Tensor out = stack.output();
  Call call(take_call(stack));
  call.write_to(out);
  call.run(false);
}

// Says whether the result includes the adapters' term.
void linear_out_with_lora(Stack stack, StableIValue* results) {
  const Tensor out = stack.output();
  Tensor hidden = stack.tensor();
  Tensor up = stack.tensor();
  Call call(take_call(stack));
  call.write_to(out);
  const bool added = call.add_lora(hidden, up);
  call.run(false);
  results[0] = stable::from(added);
}

void plan(Stack stack, StableIValue* results) {
  const bitroof_plan chosen = Call(take_call(stack)).plan();
  results[0] = stable::from(std::string(chosen.kernel));
  results[1] = stable::from(chosen.scratch_bytes);
}

void check_linear(Stack stack, StableIValue* /*results*/) {
  const Tensor out = stack.optional_tensor();
  Call call(take_call(stack));
  if (out) call.write_to(out);
  call.validate();
}

void check_weight(Stack stack, StableIValue* /*results*/) {
  const WeightArguments tensors = stack.weight();
  const bitroof_weight weight = describe_weight(tensors);
  check(bitroof_validate(&weight, nullptr));
}

void dequantize(Stack stack, StableIValue* results) {
  const WeightArguments tensors = stack.weight();
  const bitroof_weight weight = describe_weight(tensors);
  check(bitroof_validate(&weight, nullptr));
  const Device device = tensors.codes.device();
  const Sizes rows(&weight.n, 1);
  Tensor out = Tensor::empty(rows, weight.k, aoti_torch_dtype_float32(), device);
  const bitroof_matrix matrix = describe_out(out, rows, device);
  Context context(device);
  context.finish(bitroof_dequantize(context.get(), &weight, &matrix));
  results[0] = stable::from(out.release());
}

void transform(Stack stack, StableIValue* results) {
  Tensor x = stack.tensor();
  const TransformArguments tensors = stack.transform();
  const Device device = x.device();
  const bitroof_transform steps = describe_transform(tensors, device);
  const bitroof_matrix source = describe_input(x, device);
  Tensor out = Tensor::empty(x.leading_sizes(), source.cols, x.dtype(), device);
  const bitroof_matrix matrix = describe_out(out, x.leading_sizes(), device);
  Context context(device);
  context.finish(bitroof_apply_transform(context.get(), &steps, &source, &matrix));
  results[0] = stable::from(out.release());
}

// Gives codes [..., k] and scales [..., 1]. The codes' rows are aligned, as tuned kernels need.
void quantize_rows(const Tensor& x, int64_t k, const bitroof_transform& transform,
                   bitroof_quantize_args args, StableIValue* results) {
  constexpr int64_t kRowAlignment = 16;
  const int64_t pitch = (k + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  const int32_t dtype = args.activations == BITROOF_ACTIVATIONS_FP8
                            ? aoti_torch_dtype_float8_e4m3fn()
                            : aoti_torch_dtype_int8();
  const Device device = x.device();
  Tensor codes = Tensor::empty_rows(x.leading_sizes(), k, pitch, dtype, device);
  Tensor scales = Tensor::empty(x.leading_sizes(), 1, aoti_torch_dtype_float32(), device);
  args.size = sizeof(args);
  args.codes = describe_row_codes(codes, device);
  args.scale = describe_row_scales(scales, x.leading_sizes(), device);
  Context context(device);
  context.finish(bitroof_quantize_activations(context.get(), &transform, &args));
  results[0] = stable::from(codes.release());
  results[1] = stable::from(scales.release());
}

void quantize_activations(Stack stack, StableIValue* results) {
  Tensor x = stack.tensor();
  const WeightArguments tensors = stack.weight();
  const bitroof_weight weight = describe_weight(tensors);
  bitroof_linear_args product{};
  product.size = sizeof(product);
  product.activations = stack.small_int();
  product.input_act = stack.small_int();
  product.x = describe_input(x, tensors.codes.device());
  product.y = describe_result(x.leading_sizes(), weight.n, x.dtype());
  check(bitroof_validate(&weight, &product));
  bitroof_quantize_args args{};
  args.x = product.x;
  args.input_act = product.input_act;
  args.activations = product.activations;
  quantize_rows(x, weight.k, weight.transform, args, results);
}

void quantize_with_levels(Stack stack, StableIValue* results) {
  Tensor x = stack.tensor();
  const TransformArguments steps = stack.transform();
  const Tensor boundaries = stack.tensor();
  const Tensor levels = stack.tensor();
  bitroof_quantize_args args{};
  args.epsilon = static_cast<float>(stack.take<double>());
  args.x = describe_input(x, x.device());
  describe_levels(boundaries, levels, x.device(), args);
  quantize_rows(x, args.x.cols, describe_transform(steps, x.device()), args, results);
}

void codebook(Stack stack, StableIValue* results) {
  const auto k = stack.take<int64_t>();
  const int32_t bits = stack.small_int();
  Tensor centroids = Tensor::empty({}, int64_t{1} << std::clamp(bits, 0, 8),
                                   aoti_torch_dtype_float64(), {aoti_torch_device_type_cpu(), -1});
  check(bitroof_codebook(k, bits, static_cast<double*>(centroids.mutable_data())));
  results[0] = stable::from(centroids.release());
}

void kernel_name(Stack stack, StableIValue* results) {
  const char* name = bitroof_kernel_name(stack.small_int());
  results[0] = stable::from(std::string(name != nullptr ? name : ""));
}

void force_kernel(Stack stack, StableIValue* /*results*/) {
  const int32_t row = stack.small_int();
  Context::force_kernel(row < 0 ? nullptr : bitroof_kernel_name(row));
}

void plan_as(Stack stack, StableIValue* /*results*/) { Context::plan_as(stack.small_int()); }

void cuda_architectures(Stack /*stack*/, StableIValue* results) {
  results[0] = stable::from(std::string(bitroof_cuda_architectures()));
}

void runs_on_cuda(Stack /*stack*/, StableIValue* results) {
  results[0] = stable::from(has_cuda_kernels());
}

template <void (*Operator)(Stack, StableIValue*)>
void boxed(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Operator(Stack(values), values);
}

void add_kernels(stable::StableLibrary& library) {
  library.impl("linear", boxed<linear>);
  library.impl("plain_linear", boxed<plain_linear>);
  library.impl("linear_out", boxed<linear_out>);
  library.impl("linear_out_with_lora", boxed<linear_out_with_lora>);
  library.impl("plan", boxed<plan>);
  library.impl("dequantize", boxed<dequantize>);
  library.impl("transform", boxed<transform>);
  library.impl("quantize_activations", boxed<quantize_activations>);
  library.impl("quantize_with_levels", boxed<quantize_with_levels>);
}

}  // namespace

STABLE_TORCH_LIBRARY(bitroof, library) {
  // Rare tensors come last, where a caller can leave them out.
  const std::string weight =
      "str layout, Tensor codes, Tensor scale, Tensor? shift=None, Tensor? table=None, "
      "Tensor? gather=None, Tensor? column_scale=None, Tensor? coarse_scale=None, "
      "Tensor? coarse_shift=None";
  const std::string steps = ", int activations=0, int input_act=0";
  const std::string call = "Tensor x, Tensor? bias, ScalarType? out_dtype, int? scratch_limit, " +
                           weight + steps + ", Tensor? x_scale=None";
  const std::string transformed =
      "Tensor x, Tensor? gather, Tensor? column_scale, int rotation, int block";
  library.def(("linear(" + call + ") -> Tensor").c_str());
  library.def(("plain_linear(Tensor x, Tensor? bias, " + weight + ") -> Tensor").c_str());
  library.def(("differentiable_linear(" + call + ") -> Tensor").c_str());
  library.def(("linear_out(Tensor(a!) out, " + call + ") -> ()").c_str());
  library.def(
      ("linear_out_with_lora(Tensor(a!) out, Tensor hidden, Tensor up, " + call + ") -> bool")
          .c_str());
  library.def(("plan(" + call + ") -> (str, int)").c_str());
  library.def(("check_linear(Tensor? out, " + call + ") -> ()").c_str());
  library.def(("check_weight(" + weight + ") -> ()").c_str());
  library.def(("dequantize(" + weight + ") -> Tensor").c_str());
  library.def(("input_gradient(Tensor grad, " + weight + ") -> Tensor").c_str());
  library.def(("transform(" + transformed + ") -> Tensor").c_str());
  library.def(
      ("quantize_activations(Tensor x, " + weight + steps + ") -> (Tensor, Tensor)").c_str());
  library.def(("quantize_with_levels(" + transformed +
               ", Tensor boundaries, Tensor levels, float epsilon) -> (Tensor, Tensor)")
                  .c_str());
  library.def("codebook(int k, int bits) -> Tensor");
  library.def("plan_as(int architecture) -> ()");
  library.def("kernel_name(int row) -> str");
  library.def("force_kernel(int row) -> ()");
  library.def("cuda_architectures() -> str");
  library.def("runs_on_cuda() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(bitroof, CompositeExplicitAutograd, library) {
  library.impl("check_linear", boxed<check_linear>);
  library.impl("check_weight", boxed<check_weight>);
  library.impl("codebook", boxed<codebook>);
  library.impl("plan_as", boxed<plan_as>);
  library.impl("kernel_name", boxed<kernel_name>);
  library.impl("force_kernel", boxed<force_kernel>);
  library.impl("cuda_architectures", boxed<cuda_architectures>);
  library.impl("runs_on_cuda", boxed<runs_on_cuda>);
}

STABLE_TORCH_LIBRARY_IMPL(bitroof, CPU, library) { add_kernels(library); }

// ROCm shares this dispatch key. Without these kernels it falls to the portable path.
STABLE_TORCH_LIBRARY_IMPL(bitroof, CUDA, library) {
  if (has_cuda_kernels()) add_kernels(library);
}

}  // namespace bitroof::binding
