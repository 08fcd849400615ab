// Put the CPU's kernels behind the aten operators of device "npu".
// No Python.h and no pybind: this is loaded with torch.ops.load_library.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "host_call.h"

namespace emulator {
namespace {

using Key = c10::DispatchKey;

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) { HostCall(op, stack).run(); }

// torch_npu has its own derivatives for some aten operators, and they call CANN.
void run_stock_autograd(const c10::OperatorHandle& op, c10::Stack* stack) {
  const bool decomposes = op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
                          !op.hasKernelForDispatchKey(Key::CPU);
  op.callBoxedForDispatchKey(decomposes ? Key::CompositeImplicitAutograd : Key::Autograd, *stack);
}

// These only manage memory and call copy_, so torch_npu's own kernels work.
bool needs_no_cann(const c10::OperatorName& name) {
  return name.name == "aten::set_" || name.name == "aten::resize_" || name.name == "aten::_to_copy" ||
         name.name == "aten::empty_strided" || c10::toString(name) == "aten::empty.memory_format";
}

// A view's CPU kernel touches no data, so it takes device tensors as they are.
bool reads_no_data(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return is_view || schema.name() == "aten::is_set_to";
}

// Each operator gets its own entry, because a backend fallback would lose to composite kernels.
// One that torch_npu lacks gets none: it decomposes, or takes torch_npu's own fallback to the CPU.
void replace_aten_kernels() {
  static auto* kernels = new torch::Library(torch::Library::IMPL, "aten", Key::PrivateUse1, __FILE__, __LINE__);
  static auto* derivatives =
      new torch::Library(torch::Library::IMPL, "aten", Key::AutogradPrivateUse1, __FILE__, __LINE__);
  using Function = torch::CppFunction;

  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || needs_no_cann(name)) continue;
    const auto has = [&](Key key) { return op->hasKernelForDispatchKey(key); };
    const bool implicit = has(Key::CompositeImplicitAutograd);
    const bool composite = implicit || has(Key::CompositeExplicitAutograd) ||
                           has(Key::CompositeExplicitAutogradNonFunctional);
    const bool computes = has(Key::CPU) || name.name == "aten::copy_";
    if (!computes && !(composite && has(Key::PrivateUse1))) continue;

    const auto full_name = c10::toString(name);
    if (has(Key::PrivateUse1)) {
      kernels->impl(full_name.c_str(), computes && !reads_no_data(op->schema())
                                           ? Function::makeFromBoxedFunction<&run_on_host>()
                                           : Function::makeFromBoxedFunction<&call_cpu_kernel>());
    }
    if (has(Key::AutogradPrivateUse1) && (implicit || has(Key::Autograd))) {
      derivatives->impl(full_name.c_str(), Function::makeFromBoxedFunction<&run_stock_autograd>());
    }
  }
}

// On a device, backward through these only warns, and passes no gradient on.
void refuse_missing_derivatives() {
  static auto* refusals =
      new torch::Library(torch::Library::IMPL, "npu", Key::AutogradPrivateUse1, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("npu::")) continue;
    const auto has = [&](Key key) { return op->hasKernelForDispatchKey(key); };
    if (has(Key::PrivateUse1) && !has(Key::AutogradPrivateUse1) && !has(Key::Autograd)) {
      refusals->impl(c10::toString(name).c_str(), torch::autograd::autogradNotImplementedFallback());
    }
  }
}

void install() {
  replace_aten_kernels();
  refuse_missing_derivatives();
}

at::Tensor host(const at::Tensor& tensor) {
  if (tensor.device().type() == kNPU) wait_for_queued_calls(tensor.device());
  return tensor_like(tensor, host_alias(tensor.storage()));
}

}  // namespace

TORCH_LIBRARY(npu_emulator, library) {
  library.def("install", &install);
  library.def("host", &host);
}

}  // namespace emulator
