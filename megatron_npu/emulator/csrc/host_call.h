// One call of an aten operator on device tensors, carried out by its CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include <set>

#include "memory.h"
#include "random.h"

namespace emulator {

// A kernel runs at once, so it must first wait for what HCCL has queued on its stream.
inline void wait_for_queued_calls(c10::Device device) {
  const auto stream = c10_npu::getCurrentNPUStream(device.index()).stream(/*need_empty=*/false);
  const auto error = aclrtSynchronizeStream(stream);
  TORCH_CHECK(!error, error == ACL_ERROR_RT_DEVICE_TASK_ABORT ? "FORCE STOP. " : "", aclGetRecentErrMsg());
}

inline void call_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Replace each defined tensor in `value`, be it one tensor or a list.
template <class Function>
void map_tensors(c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      map_tensors(item, function);
      list.set(i, item);
    }
    value = list;
  }
}

class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, c10::Stack* stack)
      : op_(op), schema_(op.schema()), stack_(*stack), is_copy_(is_copy(schema_.name())) {}

  void run() {
    const size_t first = stack_.size() - schema_.arguments().size();
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      move_to_host(schema_.arguments()[i], stack_[first + i]);
    }
    if (!device_) device_ = with_index(c10::Device(kNPU));
    wait_for_queued_calls(*device_);
    widen_mixed_gemm(first);
    {
      std::optional<BorrowedHostGenerator> borrowed;
      if (!pass_generator(first) && op_.hasTag(at::Tag::nondeterministic_seeded)) {
        borrowed.emplace(*device_);
      }
      c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
      call_cpu_kernel(op_, &stack_);
    }
    adopt_resized_outputs();
    for (size_t i = stack_.size() - schema_.returns().size(); i < stack_.size(); i++) {
      map_tensors(stack_[i], [&](const at::Tensor& result) { return to_device(result); });
    }
  }

 private:
  template <class T>
  struct Twin {
    T device, host;
  };

  static bool is_copy(const std::string& name) {
    return name == "aten::copy_" || name == "aten::_foreach_copy_";
  }

  // An NPU holds and copies float64, but Ascend lists few operators that compute in it.
  void check_dtype(const std::string& what, const at::Tensor& tensor) const {
    static const std::set<std::string> accepting = {
        "aten::_local_scalar_dense", "aten::arange", "aten::clone", "aten::copy_", "aten::fill_",
        "aten::one_",                "aten::sum",    "aten::topk",  "aten::where", "aten::zero_",
        "aten::full",                "aten::ones",   "aten::zeros", "aten::ones_like"};
    TORCH_CHECK(tensor.scalar_type() != at::kDouble || accepting.contains(schema_.name()), schema_.name(),
                ": '", what, "' must not be float64 on an NPU.");
  }

  static c10::Device with_index(c10::Device device) {
    return device.has_index() ? device : c10::impl::getDeviceGuardImpl(kNPU)->getDevice();
  }

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kNPU) {
      device_ = with_index(value.toDevice());
      value = c10::Device(c10::kCPU);
    }
    const bool is_index_list = argument.name() == "indices" && !value.isTensor();
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.device().type() == kNPU) return to_host(argument, tensor);
      const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      const bool is_scalar = tensor.dim() == 0 && !is_written;
      TORCH_CHECK(is_copy_ || is_scalar || is_index_list, schema_.name(), ": '", argument.name(),
                  "' is on ", tensor.device(), ". Expected all tensors to be on the same device.");
      host_operands_.push_back(tensor);
      return tensor;
    });
  }

  at::Tensor to_host(const c10::Argument& argument, const at::Tensor& tensor) {
    TORCH_CHECK(is_copy_ || tensors_.empty() || tensors_[0].device.device() == tensor.device(),
                schema_.name(), ": '", argument.name(), "' is on ", tensor.device(), ", not ",
                tensors_[0].device.device(), ". Expected all tensors to be on the same device.");
    check_dtype(argument.name(), tensor);
    if (!device_) device_ = tensor.device();
    // Tensors that are one, or share a storage, must stay so: kernels check for overlap.
    for (auto& twin : tensors_) {
      if (twin.device.is_same(tensor)) return twin.host;
    }
    auto shared = std::find_if(storages_.begin(), storages_.end(),
                               [&](auto& twin) { return twin.device.is_alias_of(tensor.storage()); });
    if (shared == storages_.end()) {
      storages_.push_back({tensor.storage(), host_alias(tensor.storage())});
      shared = storages_.end() - 1;
    }
    tensors_.push_back({tensor, tensor_like(tensor, shared->host)});
    return tensors_.back().host;
  }

  // An NPU adds a GEMM of 16-bit matrices to an fp32 one. The CPU's kernel wants one dtype.
  void widen_mixed_gemm(size_t first) {
    if (schema_.name() != "aten::addmm_") return;
    auto &left = stack_[first + 1], &right = stack_[first + 2];
    const auto dtype = left.toTensor().scalar_type();
    const bool is_16_bit = dtype == at::kHalf || dtype == at::kBFloat16;
    if (is_16_bit && right.toTensor().scalar_type() == dtype && stack_[first].toTensor().scalar_type() == at::kFloat) {
      left = left.toTensor().to(at::kFloat);
      right = right.toTensor().to(at::kFloat);
    }
  }

  // Returns whether the operator takes a generator.
  bool pass_generator(size_t first) {
    const auto index = schema_.argumentIndexWithName("generator");
    if (!index) return false;
    auto& value = stack_[first + *index];
    auto generator = value.isNone() ? default_generator(*device_) : value.toGenerator();
    TORCH_CHECK(generator.device().type() == kNPU, schema_.name(), ": 'generator' is on ",
                generator.device(), ", but the tensors are on ", *device_, ".");
    value = draw_host_generator(generator);
    return true;
  }

  // The kernel may have reshaped an `out=` argument, and moved it to a larger storage.
  void adopt_resized_outputs() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(copy_bytes_to_device(host, device.device()));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      if (device.sizes() == host.sizes() && device.strides() == host.strides()) continue;
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                          host.storage_offset());
      describe_storage(device);
    }
  }

  at::Tensor to_device(const at::Tensor& result) {
    for (auto& operand : host_operands_) {
      if (operand.is_same(result)) return result;  // a copy to the host
    }
    for (auto& [device, host] : tensors_) {
      if (host.is_same(result)) return device;
    }
    for (auto& [device, host] : storages_) {
      if (host.is_alias_of(result.storage())) return tensor_like(result, device);
    }
    check_dtype("dtype", result);
    storages_.push_back({copy_to_device(result.storage(), *device_), result.storage()});
    auto tensor = tensor_like(result, storages_.back().device);
    describe_storage(tensor);
    return tensor;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  c10::Stack& stack_;
  const bool is_copy_;
  std::optional<c10::Device> device_;  // where results go
  c10::SmallVector<Twin<at::Tensor>, 8> tensors_;
  c10::SmallVector<Twin<c10::Storage>, 8> storages_;
  c10::SmallVector<at::Tensor, 2> host_operands_;
};

}  // namespace emulator
