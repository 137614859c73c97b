// torch's operators on the emulated device. Each runs the CPU kernel on the same memory, as it is launched.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "runtime.h"

namespace fakecuda {
using std::optional;

// A tensor on `device` that shares the memory of `tensor`.
static Tensor alias_on(const Tensor& tensor, Device device) {
  TORCH_CHECK(tensor.layout() == kStrided, "fakecuda has only dense tensors");
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr memory(tensor.storage().mutable_data(), new Storage(tensor.storage()), release, device);
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(memory),
                  c10::GetAllocator(device.type()), /*resizable=*/true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

static Tensor on_host(const Tensor& tensor) { return tensor.is_cuda() ? alias_on(tensor, kCPU) : tensor; }

// Swaps one operator's arguments for aliases on the host, and its results for aliases on the device.
class Launch {
 public:
  explicit Launch(const std::string& name) : name_(name) {}

  void to_host(IValue& argument) {
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (argument.isDevice()) {
      if (argument.toDevice().has_index()) device_ = argument.toDevice();
      argument = Device(kCPU);
    } else if (argument.isTensor() || argument.isTensorList()) {
      replace_tensors(argument, [&](const Tensor& tensor) { return input(tensor, /*is_index=*/false); });
    } else if (argument.isOptionalTensorList()) {
      c10::List<optional<Tensor>> indices;
      for (const auto& index : argument.toOptionalTensorVector()) {
        indices.push_back(index ? optional(input(*index, /*is_index=*/true)) : std::nullopt);
      }
      argument = indices;
    }
  }

  void to_device(IValue& result) {
    replace_tensors(result, [&](const Tensor& tensor) {
      for (const auto& [original, alias] : aliases_) {
        if (alias.is_same(tensor)) return original;
      }
      return tensor.defined() ? alias_on(tensor, device()) : tensor;
    });
  }

  // The kernel may have resized an `out=` argument.
  void follow_resizes() {
    for (const auto& [original, alias] : aliases_) {
      if (original.sizes() != alias.sizes() || original.strides() != alias.strides() ||
          original.storage().data() != alias.storage().data()) {
        TensorImpl* target = original.unsafeGetTensorImpl();
        target->set_storage_keep_dtype(alias_on(alias, original.device()).storage());
        target->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

 private:
  Device device() const { return device_.value_or(Device(kCUDA, current_device)); }

  static void replace_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
    if (value.isTensor()) {
      value = replace(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> tensors = value.toTensorVector();
      for (Tensor& tensor : tensors) tensor = replace(tensor);
      value = tensors;
    }
  }

  Tensor input(const Tensor& tensor, bool is_index) {
    if (!tensor.defined() || (tensor.is_cpu() && (is_index || tensor.dim() == 0))) return tensor;
    TORCH_CHECK(tensor.is_cuda() && (!device_ || tensor.device() == *device_),
                "Expected all tensors to be on the same device, but found at least two devices, ", device(),
                " and ", tensor.device(), "! (", name_, ")");
    device_ = tensor.device();
    for (const auto& [original, alias] : aliases_) {
      if (original.is_same(tensor)) return alias;
    }
    return aliases_.emplace_back(tensor, on_host(tensor)).second;
  }

  const std::string& name_;
  optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;
};

// While this lives, CPU kernels draw from the device's generator.
struct DeviceRandomness {
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }
  static void swap() {
    Generator host = at::detail::getDefaultCPUGenerator();
    Tensor saved = host.get_state();
    host.set_state(device_generator().get_state());
    device_generator().set_state(saved);
  }
};

// Whether the host needs a result of the operator in order to go on.
static bool synchronizes(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name == "aten::_local_scalar_dense" || name == "aten::equal" ||
         (op.hasTag(Tag::dynamic_output_shape) && name != "aten::index");
}

static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  raise_sticky_error();
  state.kernels = state.kernels + 1;
  Launch launch(op.schema().name());
  size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); i++) launch.to_host((*stack)[i]);
  if (synchronizes(op)) wait_for_stream(/*pageable=*/false);
  {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    optional<DeviceRandomness> randomness;
    if (op.hasTag(Tag::nondeterministic_seeded)) randomness.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  launch.follow_resizes();
  for (size_t i = first; i < stack->size(); i++) launch.to_device((*stack)[i]);
}

static void copy_on_host(const Tensor& to, const Tensor& from) {
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  on_host(to).copy_(on_host(from));
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  raise_sticky_error();
  if (!to.numel()) return to;
  bool is_upload = !from.is_cuda(), is_download = !to.is_cuda(), waits = false;
  if (is_upload || is_download) {
    bool pageable = !pinned.contain((is_upload ? from : to).storage().data());
    state.uploads = state.uploads + is_upload;
    waits = !non_blocking || (pageable && is_download);
    if (waits) wait_for_stream(pageable);
  }
  if (state.stuck[current_stream]) return to;  // Queued behind a kernel that never ends.
  state.kernels = state.kernels + 1;
  if (is_download && !waits) {
    // Aliases, which have no Python object, so that any thread can drop them.
    downloads.queue([to = alias_on(to, kCPU), values = on_host(from).clone()] { copy_on_host(to, values); });
  } else {
    copy_on_host(to, from);
  }
  return to;
}

static Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                    optional<bool>, optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                          c10::dtype_or_default(dtype), format));
}

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                            optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_strided_generic(size, stride, &device_allocator,
                                                  DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype)));
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat> format) {
  c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, size, format);
}

// FSDP frees a gathered weight, and later refills it, by resizing its storage.
static void resize_storage(const Tensor& tensor, int64_t size) {
  c10::DeviceGuard guard(tensor.device());
  const Storage& storage = tensor.storage();
  DataPtr memory = device_allocator.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}
}  // namespace fakecuda

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fakecuda::run_on_host>()); }

// What allocates, copies or makes a view cannot go through an alias.
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", fakecuda::empty);
  m.impl("empty_strided", fakecuda::empty_strided);
  m.impl("resize_", fakecuda::resize);
  m.impl("copy_", fakecuda::copy);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
}

TORCH_LIBRARY(fakecuda, m) {
  m.def("host(Tensor tensor) -> Tensor", torch::dispatch(c10::DispatchKey::CUDA, fakecuda::on_host));
  m.def("resize_storage(Tensor tensor, int size) -> ()",
        torch::dispatch(c10::DispatchKey::CUDA, fakecuda::resize_storage));
  m.def("get_rng_state() -> Tensor", [] { return fakecuda::device_generator().get_state(); });
  m.def("set_rng_state(Tensor state) -> ()",
        [](const at::Tensor& state) { fakecuda::device_generator().set_state(state); });
}
