// What the CUDA runtime would provide: devices, streams, memory, errors and a generator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace fakecuda {
using namespace at;

constexpr int kDevices = 4, kStreams = 64;
constexpr size_t kDeviceBytes = size_t{1} << 36, kHugePageBytes = 2 << 20;

// library.py describes these fields.
struct State {
  volatile long sticky, syncs, pageable_syncs, kernels, contexts, stuck[kStreams];
  volatile double busy_until[kStreams];
  volatile long uploads, network_down;
};
extern "C" {
State fakecuda_state{};
}
static State& state = fakecuda_state;

// As in CUDA, each new thread starts on device 0 and its default stream.
static thread_local DeviceIndex current_device = 0;
static thread_local StreamId current_stream = 0;

static void raise_sticky_error() {
  TORCH_CHECK(state.sticky != 1, "CUDA error: device-side assert triggered");
  TORCH_CHECK(state.sticky != 2, "CUDA error: uncorrectable ECC error encountered");
}

static void open_context(DeviceIndex device) { state.contexts = state.contexts | 1L << device; }

static Generator& device_generator() {
  static Generator generator = at::detail::createCPUGenerator(getpid());
  return generator;
}

// Asynchronous copies to the host. They arrive only once the host has waited, which exposes a missing wait.
class Downloads {
 public:
  void queue(std::function<void()> copy) {
    std::lock_guard lock(mutex_);
    pending_.push_back(std::move(copy));
  }
  long queued() {
    std::lock_guard lock(mutex_);
    return delivered_ + pending_.size();
  }
  void deliver(long count) {
    std::lock_guard lock(mutex_);
    for (; delivered_ < count; delivered_++) {
      pending_.front()();
      pending_.pop_front();
    }
  }

 private:
  std::mutex mutex_;
  std::deque<std::function<void()>> pending_;
  long delivered_ = 0;
};
// Never destroyed, here and below: tensors outlive this library's destructors.
static Downloads& downloads = *new Downloads;

static void wait_for_stream(bool pageable) {
  state.syncs = state.syncs + 1;
  state.pageable_syncs = state.pageable_syncs + pageable;
  auto now = [] { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()); };
  while (!state.sticky && (state.stuck[current_stream] || now().count() < state.busy_until[current_stream])) {
    usleep(2000);
  }
  raise_sticky_error();
  downloads.deliver(downloads.queued());
}

class PinnedRanges {
 public:
  void add(const void* start, size_t size) {
    std::lock_guard lock(mutex_);
    sizes_[static_cast<const char*>(start)] = size;
  }
  void remove(const void* start) {
    std::lock_guard lock(mutex_);
    sizes_.erase(static_cast<const char*>(start));
  }
  bool contain(const void* pointer) {
    std::lock_guard lock(mutex_);
    auto address = static_cast<const char*>(pointer);
    auto above = sizes_.upper_bound(address);
    return above != sizes_.begin() && address < std::prev(above)->first + std::prev(above)->second;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};
static PinnedRanges& pinned = *new PinnedRanges;

// Memory that was never written reads as NaN.
static void* allocate_unwritten(size_t size) {
  TORCH_CHECK_WITH(OutOfMemoryError, size < kDeviceBytes, "CUDA out of memory.");
  if (!size) return nullptr;
  char* memory = static_cast<char*>(c10::alloc_cpu(size));
  // Every rank has a staging buffer, whose small pages would each cost a fault.
  if (size >= kHugePageBytes) madvise(memory - uintptr_t(memory) % getpagesize(), size, MADV_HUGEPAGE);
  return std::memset(memory, 0xFF, size);
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct DeviceAllocator : HostBackedAllocator {
  DataPtr allocate(size_t size) override {
    open_context(current_device);
    void* memory = allocate_unwritten(size);
    return {memory, memory, &c10::free_cpu, Device(kCUDA, current_device)};
  }
};

struct PinnedAllocator : HostBackedAllocator {
  static void release(void* memory) {
    pinned.remove(memory);
    c10::free_cpu(memory);
  }
  DataPtr allocate(size_t size) override {
    if (!state.contexts) open_context(current_device);  // torch prefers a context that exists.
    void* memory = allocate_unwritten(size);
    pinned.add(memory, size);
    return {memory, memory, &release, Device(kCPU)};
  }
};

static DeviceAllocator device_allocator;
static PinnedAllocator pinned_allocator;
static c10::AllocatorRegisterer<kCUDA> register_allocator(&device_allocator);

// torch's own events, such as autograd's, do nothing: kernels run as they are launched.
struct DeviceGuardImpl : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), current_stream);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream = stream.id();
    return before;
  }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

// For cuda.py.
extern "C" {
void fakecuda_init() { at::globalContext().lazyInitDevice(kCUDA); }
int fakecuda_device() { return current_device; }
void fakecuda_set_device(int device) { current_device = device; }
int fakecuda_stream() { return current_stream; }
void fakecuda_set_stream(int stream) { current_stream = stream; }
void fakecuda_seed(uint64_t seed) { device_generator().set_current_seed(seed); }
void fakecuda_pin(const void* start, size_t size) { pinned.add(start, size); }
void fakecuda_unpin(const void* start) { pinned.remove(start); }
int fakecuda_downloads_queued() { return downloads.queued(); }
void fakecuda_deliver(int count) { downloads.deliver(count); }
}
}  // namespace fakecuda

namespace at {
// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return fakecuda::current_device; }
  DeviceIndex getCurrentDevice() const override { return fakecuda::current_device; }
  DeviceIndex deviceCount() const override { return fakecuda::kDevices; }
  bool isPinnedPtr(const void* pointer) const override { return fakecuda::pinned.contain(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &fakecuda::pinned_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
