// Random numbers for CPU kernels that follow the state of torch_npu's generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

namespace emulator {

inline at::Generator default_generator(c10::Device device) {
  return at::detail::getPrivateUse1Hooks().getDefaultGenerator(device.index());
}

// An NPU generator is a seed and an offset. Hash them (SplitMix64) into a seed, and move on.
inline at::Generator draw_host_generator(at::Generator generator) {
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  uint64_t z = generator.current_seed() * 0x9E3779B97F4A7C15ULL + offset;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return at::detail::createCPUGenerator(z ^ (z >> 31));
}

// For kernels that take no generator, such as native_dropout: lend them the CPU's default one.
class BorrowedHostGenerator {
 public:
  explicit BorrowedHostGenerator(c10::Device device)
      : host_(at::detail::getDefaultCPUGenerator()), saved_(host_.get_state()) {
    host_.set_state(draw_host_generator(default_generator(device)).get_state());
  }
  ~BorrowedHostGenerator() { host_.set_state(saved_); }

 private:
  at::Generator host_;
  at::Tensor saved_;
};

}  // namespace emulator
