// torch.ops.bitroof.quantize_weight, for CPU tensors.
#include <torch/csrc/stable/library.h>

#include "context.h"
#include "describe.h"

namespace bitroof::binding {
namespace {

void quantize_weight(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  const auto tensor = [&](int index) { return Tensor(to<AtenTensorHandle>(values[index])); };
  Tensor dense = tensor(0).aligned();
  WeightArguments tensors;
  tensors.layout = to<std::string>(values[1]);
  tensors.codes = tensor(2);
  tensors.scale = tensor(3);
  tensors.shift = tensor(4);
  const bitroof_weight weight = describe_weight(tensors);
  const Device device = tensors.codes.device();
  const bitroof_matrix matrix = describe_input(dense, device);
  Context context(device);
  context.finish(bitroof_quantize_weight(context.get(), &matrix, &weight));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitroof, library) {
  library.def(
      "quantize_weight(Tensor dense, str layout, Tensor(a!) codes, Tensor(b!) scale, "
      "Tensor(c!) shift) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bitroof, CPU, library) {
  library.impl("quantize_weight", quantize_weight);
}

}  // namespace bitroof::binding
