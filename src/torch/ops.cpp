// The operators of torch.ops.bitroof. bitroof/dispatch.py adds their portable, fake and autocast
// implementations, and bitroof/autograd.py their gradients.
#include <torch/csrc/stable/library.h>

#include <atomic>
#include <optional>
#include <string>

#include "describe.h"
#include "errors.h"
#include "torch_cuda.h"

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
  Tensor tensor() { return Tensor(take<AtenTensorHandle>()); }
  Tensor optional_tensor() {
    return Tensor(take<std::optional<AtenTensorHandle>>().value_or(nullptr));
  }
  WeightArguments weight() {
    return {take<std::string>(), tensor(),          tensor(),
            optional_tensor(),   optional_tensor(), optional_tensor(),
            optional_tensor(),   optional_tensor(), optional_tensor()};
  }

 private:
  StableIValue* next_;
};

using GetStream = AOTITorchError (*)(int32_t device_index, void** stream);

GetStream cuda_stream_getter() {
  static const auto getter =
      reinterpret_cast<GetStream>(find_in_torch_cuda("aoti_torch_get_current_cuda_stream"));
  return getter;
}

bool has_cuda_kernels() {
  return *bitroof_cuda_architectures() != '\0' && cuda_stream_getter() != nullptr;
}

std::atomic<const char*> forced_kernel = nullptr;

void parallel_for(void* failed, int64_t count, ParallelFunc body, void* closure) {
  if (torch_parallel_for(0, count, 1, body, closure) != AOTI_TORCH_SUCCESS) {
    *static_cast<bool*>(failed) = true;
  }
}

// Torch's current stream or its threads, for one call on one device.
class Context {
 public:
  explicit Context(Device device) {
    context_.size = sizeof(context_);
    context_.kernel = forced_kernel.load(std::memory_order_relaxed);
    if (device.type == aoti_torch_device_type_cpu()) {
      uint32_t threads = 1;
      torch_get_num_threads(&threads);
      context_.parallel_for = parallel_for;
      context_.pool = &threads_failed_;
      context_.threads = static_cast<int32_t>(threads);
      return;
    }
    context_.backend = BITROOF_CUDA;
    context_.device = device.index;
    if (device.type != aoti_torch_device_type_cuda() || !has_cuda_kernels() ||
        cuda_stream_getter()(device.index, &context_.stream) != AOTI_TORCH_SUCCESS) {
      fail("RuntimeError", "could not get torch's current stream on ", to_string(device));
    }
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  bitroof_context* get() { return &context_; }

  void finish(bitroof_status status) const {
    check(status);
    if (threads_failed_) fail("RuntimeError", "torch could not run the kernel on its threads");
  }

 private:
  bitroof_context context_{};
  bool threads_failed_ = false;
};

// x as a matrix, by way of a copy if its rows are unevenly spaced.
bitroof_matrix describe_input(Tensor& x, Device device) {
  if (const auto rows = describe_rows("x", x, device)) return *rows;
  x = x.contiguous_copy();
  return describe_contiguous("x", x.leading_sizes(), x.sizes().back(), x.dtype(), x.data());
}

// The arguments that linear, linear_out, plan and check_linear share.
class Call {
 public:
  explicit Call(Stack& stack)
      : x_(stack.tensor()),
        bias_(stack.optional_tensor()),
        out_dtype_(stack.take<std::optional<int32_t>>()),
        scratch_limit_(
            stack.take<std::optional<int64_t>>().value_or(BITROOF_DEFAULT_SCRATCH_LIMIT)),
        tensors_(stack.weight()),
        device_(tensors_.codes.device()),
        weight_(describe_weight(tensors_)) {
    if (scratch_limit_ < 0) {
      fail("ValueError", "scratch_limit must not be negative, got ", scratch_limit_);
    }
    args_.size = sizeof(args_);
    args_.x = describe_input(x_, device_);
    args_.bias = describe_bias(bias_, device_);
    args_.y = describe_contiguous("out_dtype", x_.leading_sizes(), weight_.n,
                                  out_dtype_.value_or(x_.dtype()), nullptr);
  }

  void write_to(const Tensor& out) {
    args_.y = describe_out(out, x_.leading_sizes(), device_);
    if (out_dtype_ && *out_dtype_ != out.dtype()) {
      fail("TypeError", "out must have out_dtype, ", dtype_name(*out_dtype_), ", got ",
           dtype_name(out.dtype()));
    }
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
      y = Tensor::empty(x_.leading_sizes(), weight_.n, out_dtype_.value_or(x_.dtype()), device_);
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
    check(bitroof_plan_linear(context.get(), &weight_, &args_, scratch_limit_, &plan));
    return plan;
  }

  // Initialized in this order, which is the order of the stack.
  Tensor x_;
  Tensor bias_;
  std::optional<int32_t> out_dtype_;
  int64_t scratch_limit_;
  WeightArguments tensors_;
  Device device_;
  bitroof_weight weight_;
  bitroof_linear_args args_{};
};

void linear(Stack stack, StableIValue* results) {
  results[0] = stable::from(Call(stack).run(true).release());
}

void linear_out(Stack stack, StableIValue* /*results*/) {
  const Tensor out = stack.tensor();
  Call call(stack);
  call.write_to(out);
  call.run(false);
}

void plan(Stack stack, StableIValue* results) {
  const bitroof_plan chosen = Call(stack).plan();
  results[0] = stable::from(std::string(chosen.kernel));
  results[1] = stable::from(chosen.scratch_bytes);
}

void check_linear(Stack stack, StableIValue* /*results*/) {
  const Tensor out = stack.optional_tensor();
  Call call(stack);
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
  const Tensor gather = stack.optional_tensor();
  const Tensor column_scale = stack.optional_tensor();
  const auto rotation = stack.take<int64_t>();
  const auto block = stack.take<int64_t>();
  const Device device = x.device();
  const bitroof_transform steps = describe_transform(gather, column_scale, rotation, block, device);
  const bitroof_matrix source = describe_input(x, device);
  Tensor out = Tensor::empty(x.leading_sizes(), source.cols, x.dtype(), device);
  const bitroof_matrix matrix = describe_out(out, x.leading_sizes(), device);
  Context context(device);
  context.finish(bitroof_apply_transform(context.get(), &steps, &source, &matrix));
  results[0] = stable::from(out.release());
}

void kernel_name(Stack stack, StableIValue* results) {
  const char* name = bitroof_kernel_name(static_cast<int32_t>(stack.take<int64_t>()));
  results[0] = stable::from(std::string(name != nullptr ? name : ""));
}

void force_kernel(Stack stack, StableIValue* /*results*/) {
  const auto row = static_cast<int32_t>(stack.take<int64_t>());
  forced_kernel = row < 0 ? nullptr : bitroof_kernel_name(row);
}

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
  library.impl("linear_out", boxed<linear_out>);
  library.impl("plan", boxed<plan>);
  library.impl("dequantize", boxed<dequantize>);
  library.impl("transform", boxed<transform>);
}

}  // namespace

STABLE_TORCH_LIBRARY(bitroof, library) {
  // Rare tensors come last, where a caller can leave them out.
  const std::string weight =
      "str layout, Tensor codes, Tensor scale, Tensor? shift=None, Tensor? table=None, "
      "Tensor? gather=None, Tensor? column_scale=None, Tensor? coarse_scale=None, "
      "Tensor? coarse_shift=None";
  const std::string call =
      "Tensor x, Tensor? bias, ScalarType? out_dtype, int? scratch_limit, " + weight;
  library.def(("linear(" + call + ") -> Tensor").c_str());
  library.def(("differentiable_linear(" + call + ") -> Tensor").c_str());
  library.def(("linear_out(Tensor(a!) out, " + call + ") -> ()").c_str());
  library.def(("plan(" + call + ") -> (str, int)").c_str());
  library.def(("check_linear(Tensor? out, " + call + ") -> ()").c_str());
  library.def(("check_weight(" + weight + ") -> ()").c_str());
  library.def(("dequantize(" + weight + ") -> Tensor").c_str());
  library.def(("input_gradient(Tensor grad, " + weight + ") -> Tensor").c_str());
  library.def(
      "transform(Tensor x, Tensor? gather, Tensor? column_scale, int rotation, int block) "
      "-> Tensor");
  library.def("kernel_name(int row) -> str");
  library.def("force_kernel(int row) -> ()");
  library.def("cuda_architectures() -> str");
  library.def("runs_on_cuda() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(bitroof, CompositeExplicitAutograd, library) {
  library.impl("check_linear", boxed<check_linear>);
  library.impl("check_weight", boxed<check_weight>);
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
