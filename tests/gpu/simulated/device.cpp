// Gives a CPU build of PyTorch a "cuda" device, whose operators are the CPU's. Load it before importing torch.
//
// A device address is a host address with a high bit set, so host code that reads one crashes, as it would on a GPU.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

std::atomic<int64_t> bytes_allocated;

namespace at {
namespace {

constexpr uintptr_t kOnDevice = uintptr_t{1} << 55;
const Device kDevice(kCUDA, 0);

void* flipped(const void* address) {
  return address ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kOnDevice) : nullptr;
}

struct Held {
  Storage host;
  int64_t bytes = host.nbytes();
  explicit Held(Storage storage) : host(std::move(storage)) { bytes_allocated += bytes; }
  ~Held() { bytes_allocated -= bytes; }
};

DataPtr on_device(const Storage& host) {
  return {flipped(host.data()), new Held(host), [](void* held) { delete static_cast<Held*>(held); }, kDevice};
}

struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    return on_device(Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(flipped(to), flipped(from), bytes);
  }
} allocator;
REGISTER_ALLOCATOR(kCUDA, &allocator)

// One device and one stream, on which work is done at once.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  DeviceIndex deviceCount() const noexcept override { return 1; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91000; }
  long versionRuntimeCuDNN() const override { return 91000; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);  // found by this name

// The host's side of one call. Each storage has one twin, so that aliasing survives in both directions.
class Twins {
 public:
  IValue across(const IValue& value, DeviceType to) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().device().type() != to) {
      const Tensor& tensor = value.toTensor();
      DispatchKeySet keys(to == kCPU ? DispatchKey::CPU : DispatchKey::CUDA);
      c10::InferenceMode like_it(tensor.is_inference());  // a view of a weight is no inference tensor in any mode
      Tensor twin = detail::make_tensor<TensorImpl>(storage(tensor.storage()), keys, tensor.dtype());
      lay_out_like(twin, tensor);
      return twin;
    }
    if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t at = 0; at < list.size(); ++at) list.set(at, across(list.get(at), to));
      return list;
    }
    if (value.isStorage() && value.toStorage().device_type() != to) return storage(value.toStorage());
    return value.isDevice() ? IValue(Device(to)) : value;
  }

  // After an operator that may have resized the twin, or given it another storage.
  void update(const Tensor& tensor, const Tensor& twin) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage(twin.storage()));
    lay_out_like(tensor, twin);
  }

 private:
  std::vector<std::pair<Storage, Storage>> pairs_;  // host, device

  Storage storage(const Storage& given) {
    for (auto& [host, device] : pairs_) {
      if (device.is_alias_of(given)) return host;
      if (!host.is_alias_of(given)) continue;
      if (flipped(host.data()) != device.data()) {
        device.set_data_ptr_noswap(on_device(host));
        device.set_nbytes(host.nbytes());
      }
      return device;
    }
    bool is_host = given.device_type() == kCPU;
    DataPtr data = is_host ? on_device(given) : DataPtr(flipped(given.data()), Device(kCPU));
    Allocator* owner = is_host ? &allocator : c10::GetCPUAllocator();
    Storage twin(Storage::use_byte_size_t(), given.nbytes(), std::move(data), owner, /*resizable=*/true);
    pairs_.emplace_back(is_host ? given : twin, is_host ? twin : given);
    return twin;
  }

  static void lay_out_like(const Tensor& tensor, const Tensor& model) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
  }
};

Generator& generator() {
  static Generator only = detail::createCPUGenerator();
  return only;
}

// With NaNs that differ from one tensor to the next, when they are read as integers.
void fill_with_garbage(const Storage& fresh) {
  static std::atomic<uint32_t> count;
  uint32_t word = 0x7FF87FC0 | (count++ & 0x3F);
  std::fill_n(static_cast<uint32_t*>(fresh.mutable_data()), std::min<size_t>(fresh.nbytes(), 1 << 24) / 4, word);
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  size_t count = schema.arguments().size();
  Stack given(stack->end() - count, stack->end()), twinned;
  stack->resize(stack->size() - count);
  bool takes_host_tensors = name == "aten::copy_" || name == "aten::index" || name.find("index_put") != name.npos;
  Twins twins;
  for (size_t at = 0; at < count; ++at) {
    const IValue& value = given[at];
    bool is_astray = value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() && value.toTensor().dim();
    TORCH_CHECK(takes_host_tensors || !is_astray, "Expected all tensors to be on the same device in ", name);
    bool draws = schema.arguments()[at].name() == "generator" && value.isNone();
    twinned.push_back(draws ? IValue(generator()) : twins.across(value, kCPU));
  }

  Stack results = twinned;
  AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &results);
  if (name == "aten::empty" || name == "aten::empty_strided") fill_with_garbage(results[0].toTensor().storage());

  for (size_t at = 0; at < count; ++at) {
    const auto* alias = schema.arguments()[at].alias_info();
    if (alias && alias->isWrite() && given[at].isTensor() && given[at].toTensor().is_cuda()) {
      twins.update(given[at].toTensor(), twinned[at].toTensor());
    }
  }
  for (const IValue& result : results) {
    auto is_same = [&](const IValue& twin) { return result.isTensor() && twin.isTensor() && result.is(twin); };
    auto found = std::find_if(twinned.begin(), twinned.end(), is_same);
    stack->push_back(found == twinned.end() ? twins.across(result, kCUDA) : given[found - twinned.begin()]);
  }
}

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double, bool, std::optional<double>, bool) {
  const auto& allowed = globalContext();
  bool fits = query.dim() == 4 && query.element_size() <= 4 && query.sym_size(1) == key.sym_size(1) &&
      query.sym_size(3) % 4 == 0;
  bool is_half = fits && query.element_size() == 2 && !(mask && mask->requires_grad());
  return int64_t(is_half && !mask && allowed.userEnabledFlashSDP() ? SDPBackend::flash_attention
                 : is_half && allowed.userEnabledCuDNNSDP()        ? SDPBackend::cudnn_attention
                 : fits && allowed.userEnabledMemEfficientSDP()    ? SDPBackend::efficient_attention
                                                                   : SDPBackend::math);
}

}  // namespace

extern "C" void serve_from_host(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// The handle is a `torch.Generator`'s `_cdata`.
extern "C" void start(c10::GeneratorImpl* handle) {
  generator() = Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(handle));
  native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
}

}  // namespace at
