// A device type for torch whose tensors live in host memory, with two devices.
// It exists for what torch does around a device: each gets an autograd worker thread of its own.
// Only allocation, copies and views are defined here. Every other operator runs on the CPU.
// As on any GPU, an operator refuses tensors from two devices. As on Apple's, device 1 has no
// float64, and can be synchronized only as a whole.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

using at::Device;
using at::IntArrayRef;
using at::Stream;
using at::Tensor;
template <typename T>
using Maybe = std::optional<T>;

constexpr auto kType = at::DeviceType::PrivateUse1;
constexpr at::DeviceIndex kLikeApple = 1;
thread_local at::DeviceIndex current_index = 0;
thread_local bool in_fallback = false;
std::atomic<int64_t> reads{0};

// A non-blocking copy to the host arrives only when its thread waits for the stream or device.
thread_local std::vector<std::pair<Tensor, Tensor>> in_flight;

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kType; }
  at::DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(kType, current_index); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // All other work is done when a call returns, so there is one stream.
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const at::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream& stream) const override {
    TORCH_CHECK(stream.device_index() != kLikeApple, "Backend doesn't support synchronizing streams.");
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(const at::DeviceIndex) const override {
    for (auto& [to, from] : std::exchange(in_flight, {})) to.copy_(from);
  }
  void recordDataPtrOnStream(const at::DataPtr&, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

struct HostAllocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes + 1);
    return {memory, memory, &c10::free_cpu, Device(kType, current_index)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(at::kCPU); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(at::DeviceIndex) const override { return true; }
};

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

const at::DispatchKeySet kKeys(at::DispatchKey::PrivateUse1);

at::ScalarType supported(Maybe<at::ScalarType> given) {
  const at::ScalarType dtype = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(current_index != kLikeApple || c10::toRealValueType(dtype) != at::kDouble,
                   "worker:1 doesn't support float64.");
  return dtype;
}

Tensor empty(IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<Device> device,
             Maybe<bool>, Maybe<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<Device> device, Maybe<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, Maybe<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const at::Storage& storage = tensor.storage();
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (needed > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    at::DataPtr larger = allocator.allocate(needed);
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return tensor;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                               tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (non_blocking && to.is_cpu() && !in_fallback) {
    in_flight.emplace_back(to.zero_(), on_host(from).clone());
    return to;
  }
  if (to.is_cpu() && !in_fallback) ++reads;
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

// Only indices and single numbers may come from the CPU.
void require_one_device(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  Maybe<Device> first;
  const auto check = [&](const c10::IValue& value, bool is_index) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu() && (is_index || tensor.dim() == 0)) return;
    if (!first) first = tensor.device();
    TORCH_CHECK(tensor.device() == *first, "Expected all tensors to be on the same device, but ",
                op.schema().name(), " got ", *first, " and ", tensor.device(), ".");
  };
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    check(value, false);
    if (!value.isList()) continue;
    for (const c10::IValue& item : value.toListRef()) check(item, value.isOptionalTensorList());
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_one_device(op, *stack);
  // On a real device these wait for it, to give a number or to learn a result's size.
  const std::string& name = op.schema().name();
  if (name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero" ||
      name == "aten::masked_select") {
    ++reads;
  }
  struct Scope {
    const bool outer = std::exchange(in_fallback, true);
    ~Scope() { in_fallback = outer; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY(worker_devices, library) {
  library.def("reads", []() -> int64_t { return reads; });
}

}  // namespace
