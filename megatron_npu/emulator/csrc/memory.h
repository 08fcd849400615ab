// The same bytes, seen as a host tensor or as a device tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch_npu/csrc/core/NPUStorageImpl.h>

#include <cstring>

namespace emulator {

constexpr auto kNPU = c10::DeviceType::PrivateUse1;

// A host storage over a device storage's bytes, which it keeps alive.
inline c10::Storage host_alias(const c10::Storage& storage) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr bytes(const_cast<void*>(storage.data()), new c10::Storage(storage), release, c10::kCPU);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes),
                      c10::GetCPUAllocator(), /*resizable=*/true);
}

// A copy in memory from torch_npu's own allocator, so that its statistics are true.
inline c10::DataPtr copy_bytes_to_device(const c10::Storage& storage, c10::Device device) {
  c10::DeviceGuard guard(device);
  auto bytes = c10::GetAllocator(kNPU)->allocate(storage.nbytes());
  if (storage.nbytes() > 0) std::memcpy(bytes.get(), storage.data(), storage.nbytes());
  return bytes;
}

inline c10::Storage copy_to_device(const c10::Storage& storage, c10::Device device) {
  return c10::make_storage_impl(c10::StorageImpl::use_byte_size_t(), storage.nbytes(),
                                copy_bytes_to_device(storage, device), c10::GetAllocator(kNPU),
                                /*resizable=*/true, device);
}

// A tensor laid out like `model`, over another storage.
inline at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage) {
  auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                         model.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  impl->_set_conj(model.is_conj());
  impl->_set_neg(model.is_neg());
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) impl->set_wrapped_number(true);
  return tensor;
}

// Fill in the descriptor that torch_npu reads to save or deep-copy a tensor.
inline void describe_storage(const at::Tensor& tensor) {
  auto* storage = static_cast<torch_npu::NPUStorageImpl*>(tensor.storage().unsafeGetStorageImpl());
  auto& descriptor = storage->npu_desc_;
  descriptor.base_sizes_ = {static_cast<int64_t>(storage->nbytes() / tensor.itemsize())};
  descriptor.storage_sizes_ = descriptor.base_sizes_;
  descriptor.base_strides_ = {1};
  descriptor.origin_format_ = descriptor.npu_format_ = ACL_FORMAT_ND;
  descriptor.data_type_ = tensor.dtype();
}

}  // namespace emulator
