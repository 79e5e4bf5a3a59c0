// An accelerator whose memory is the host's and whose kernels are the CPU's, under CUDA's rules for placement.
//
// It is C++ because torch lets Python provide neither an allocator nor a generator, and because a device guard
// written in Python aborts the process when backward raises.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;

constexpr auto kType = c10::kPrivateUse1;
constexpr DeviceIndex kDevices = 8;
thread_local DeviceIndex current = 0;

Device with_index(Device device) { return device.has_index() ? device : Device(kType, current); }

// Devices and streams. Every operator has finished when it returns, so there is never anything to wait for.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = with_index(device).index(); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current, with_index(device).index())};
  }
  c10::Stream getStream(Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

// Memory

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_allocator;

// Ordinary host memory, with a record of which blocks it has handed out.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // Never destroyed: tensors outlive static objects.

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    void* data = c10::alloc_cpu(bytes);
    blocks.insert(data);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_allocator;

// Random numbers. As on CUDA they are apart from the CPU's, and the state is a seed and an offset.

struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(DeviceIndex index)
      : GeneratorImpl(with_index({kType, index}), c10::DispatchKeySet(DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom()), state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.dtype() == at::kByte, "RNG state must be a torch.ByteTensor");
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Storage storage(Storage::use_byte_size_t(), sizeof state, c10::GetCPUAllocator(), true);
    std::memcpy(storage.mutable_data(), state, sizeof state);
    auto bytes = c10::make_intrusive<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>());
    bytes->set_sizes_contiguous({int64_t(sizeof state)});
    return bytes;
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto& generators = *new std::array<at::Generator, kDevices>;
  auto& generator = generators.at(with_index({kType, index}).index());
  if (!generator.defined()) generator = at::make_generator<Generator>(index);
  return generator;
}

// While it lives, the CPU's kernels draw from a device's generator, and the CPU's own sequence stands still.
class LentGenerator {
  at::CPUGeneratorImpl* cpu_ = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  c10::intrusive_ptr<c10::TensorImpl> before_ = cpu_->get_state();

 public:
  explicit LentGenerator(at::Generator generator) {
    cpu_->set_current_seed(generator.current_seed() * 0x9E3779B1 + generator.get_offset() + 1);
    generator.set_offset(generator.get_offset() + 4);
  }
  ~LentGenerator() { cpu_->set_state(*before_); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void setCurrentDevice(DeviceIndex index) const override { exchangeDevice(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    return Guard().exchangeDevice({kType, index}).index();
  }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedAllocator::mutex);
    return PinnedAllocator::blocks.count(data);
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    auto data = device_allocator.allocate(bytes);
    data.unsafe_set_device(storage.device());
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

// Operators

template <typename Function>
IValue map_values(const IValue& value, const Function& function) {
  if (!value.isList() || !(value.isTensorList() || value.isOptionalTensorList())) return function(value);
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(function(item));
  return list;
}

void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto keys = c10::DispatchKeySet(key) | (like.key_set() & c10::DispatchKeySet(DispatchKey::ZeroTensor));
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(like, tensor);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// One call's CPU twins of device tensors. A twin shares its original's memory, so nothing is copied.
class Twins {
  template <typename T>
  struct Pair {
    T original, twin;
  };
  std::vector<Pair<Storage>> storages_;
  std::vector<Pair<Tensor>> tensors_;

 public:
  Storage to_host(const Storage& storage) {
    for (auto& [original, twin] : storages_)
      if (original.is_alias_of(storage)) return twin;
    c10::DataPtr borrowed(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get(), c10::kCPU);
    Storage twin(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    return storages_.emplace_back(storage, twin).twin;
  }

  Tensor to_host(const Tensor& tensor) {
    for (auto& [original, twin] : tensors_)
      if (original.is_same(tensor)) return twin;
    return tensors_.emplace_back(tensor, tensor_over(to_host(tensor.storage()), DispatchKey::CPU, tensor)).twin;
  }

  bool has_twin(const Tensor& host) const {
    return std::any_of(tensors_.begin(), tensors_.end(), [&](auto& pair) { return pair.twin.is_same(host); });
  }

  // The device takes over whatever memory the kernel allocated, for a result or to resize an argument.
  Storage to_device(const Storage& storage, Device device) {
    auto pair = std::find_if(storages_.begin(), storages_.end(), [&](auto& p) { return p.twin.is_alias_of(storage); });
    if (pair == storages_.end()) {
      Storage fresh(Storage::use_byte_size_t(), storage.nbytes(), {nullptr, device}, &device_allocator, true);
      pair = storages_.insert(pair, {fresh, storage});
    }
    if (storage.data_ptr().get_context()) {  // Borrowed memory has none.
      c10::DataPtr data = storage.set_data_ptr({storage.mutable_data(), c10::kCPU});
      data.unsafe_set_device(device);
      pair->original.set_data_ptr_noswap(std::move(data));
      pair->original.set_nbytes(storage.nbytes());
    }
    return pair->original;
  }

  Tensor to_device(const Tensor& tensor, Device device) {
    for (auto& [original, twin] : tensors_)
      if (twin.is_same(tensor)) return original;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided, "The simulated device has no sparse tensors");
    // A view of an ordinary tensor is an ordinary one, in inference mode too.
    bool views_ordinary = std::any_of(tensors_.begin(), tensors_.end(), [&](auto& pair) {
      return !pair.original.is_inference() && pair.twin.is_alias_of(tensor);
    });
    std::optional<c10::InferenceMode> mode;
    if (views_ordinary && c10::InferenceMode::is_enabled()) mode.emplace(false);
    return tensor_over(to_device(tensor.storage(), device), DispatchKey::PrivateUse1, tensor);
  }

  // For `resize_`, `set_` and `out=`.
  void update_originals() {
    for (auto& [original, twin] : tensors_) {
      Storage storage = to_device(twin.storage(), original.device());
      if (!storage.is_alias_of(original.storage())) original.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (twin.sizes() != original.sizes() || twin.strides() != original.strides() ||
          twin.storage_offset() != original.storage_offset())
        copy_layout(twin, original);
    }
  }
};

// Beside device tensors, CUDA takes from the CPU only indices, and lone numbers that it does not write to.
bool may_stay_on_cpu(const Tensor& tensor, const IValue& whole, const c10::Argument& argument) {
  bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  if (whole.isList()) return argument.name() == "indices" || argument.name() == "scalars";
  return (tensor.dim() == 0 && !is_written) || argument.name() == "scalars";
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const bool is_copy = schema.name() == "aten::copy_";
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  Twins twins;

  auto expect_same = [&](Device found) {
    TORCH_CHECK(is_copy || device.value_or(found) == found, "Expected all tensors to be on the same device, but found ",
                *device, " and ", found, " in ", schema.name());
    device = found;
  };
  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    *value = map_values(*value, [&](const IValue& item) -> IValue {
      if (item.isTensor() && item.toTensor().defined()) {
        const Tensor& tensor = item.toTensor();
        if (tensor.is_cpu() && (is_copy || may_stay_on_cpu(tensor, *value, argument))) return item;
        expect_same(tensor.device());
        return tensor.is_cpu() ? tensor : twins.to_host(tensor);
      }
      if (item.isStorage()) return expect_same(item.toStorage().device()), twins.to_host(item.toStorage());
      if (item.isDevice()) return expect_same(with_index(item.toDevice())), Device(c10::kCPU);
      if (item.isGenerator()) return generator = item.toGenerator(), IValue();
      return item;
    });
    ++value;
  }
  TORCH_CHECK(device && device->type() == kType, "Expected all tensors to be on the same device in ", schema.name());
  TORCH_CHECK(!generator || generator->device().type() == kType, "Expected a '", kType,
              "' device type for generator but found 'cpu'");

  {
    std::optional<LentGenerator> lent;
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      lent.emplace(generator.value_or(default_generator(device->index())));
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }

  twins.update_originals();
  value = stack->end() - schema.returns().size();
  for (; value != stack->end(); ++value) {
    *value = map_values(*value, [&](const IValue& item) -> IValue {
      if (!item.isTensor() || !item.toTensor().defined()) return item;
      // A copy to the host returns its destination, which must stay where it is.
      return is_copy && !twins.has_twin(item.toTensor()) ? item.toTensor() : twins.to_device(item.toTensor(), *device);
    });
  }
}

// CUDA's kernel takes integers too, and transformers' experts rely on that.
void histogram(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  IValue& input = *(stack->end() - op.schema().arguments().size());
  auto dtype = input.toTensor().scalar_type();
  if (c10::isIntegralType(dtype, false)) input = input.toTensor().to(at::kDouble);
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

void do_nothing(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

bool always(const Tensor&, const Tensor&) { return true; }

torch::Library& aten_kernels(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);  // Its kernels last as it does.
}

}  // namespace

extern "C" void install() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  auto& aten = aten_kernels(DispatchKey::PrivateUse1);
  auto& dispatcher = c10::Dispatcher::singleton();
  // These have one kernel for all devices, which then looks for a device that it knows.
  const std::set<std::string> also = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  for (const auto& name : dispatcher.getAllOpNames()) {
    bool is_wanted = dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::CPU) ||
                     (also.count(name.name) && name.overload_name.empty());
    if (is_wanted && name.getNamespace() == "aten" && c10::toString(name) != "aten::histc")
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
  aten.impl("histc", torch::CppFunction::makeFromBoxedFunction<histogram>());
  aten.impl("record_stream", torch::CppFunction::makeFromBoxedFunction<do_nothing>());
  aten.impl("_has_compatible_shallow_copy_type", always);  // `parameter.data = ...` may change the device.
  auto& autograd = aten_kernels(DispatchKey::AutogradPrivateUse1);
  autograd.impl("_has_compatible_shallow_copy_type", always);
}

extern "C" int device_count() { return kDevices; }

extern "C" uint64_t* generator_state(int index) { return default_generator(index).get<Generator>()->state; }

extern "C" int current_device() { return current; }

extern "C" void set_device(int index) { current = index; }
