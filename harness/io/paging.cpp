#include "harness/io/paging.h"

#include "harness/io/errors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

namespace twinstep {
namespace {

// Shares of the budget, as divisors.
constexpr int64_t kSmallestPaged = 3 << 10;  // 1 MiB of the usual one
constexpr int64_t kLastingInMemory = 6;
constexpr int64_t kKeptForReuse = 4;
constexpr int64_t kResidentOfFiles = 3;
constexpr auto kTrimInterval = std::chrono::milliseconds(10);

int64_t resident_file_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

/// LibTorch's allocator for the host, from the first Paging on. Libraries keep its blocks in their
/// caches, so it is never taken out again.
class Pager final : public c10::Allocator {
 public:
  static Pager& get() {
    static auto* const pager = new Pager;
    return *pager;
  }

  std::atomic<int64_t> budget = 0;  // 0: no Paging

  bool pages(size_t bytes) const {
    return budget > 0 && std::cmp_greater_equal(bytes, budget / kSmallestPaged) && bytes > 0;
  }
  bool keeps_lasting(size_t bytes) const {
    return !pages(bytes) || std::cmp_less(in_memory_ + bytes, budget / kLastingInMemory);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (!pages(bytes)) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* data =
        std::cmp_greater(in_memory_ + bytes, budget.load()) ? in_new_file(bytes) : in_memory(bytes);
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void* in_new_file(size_t bytes) {
    const Path folder = std::filesystem::temp_directory_path();
    std::string name = folder / "twinstep-XXXXXX";
    const int file = mkostemp(name.data(), O_CLOEXEC);
    // Reserved now, since a full disk would later end the process by a signal.
    const int error = file < 0 ? errno : posix_fallocate(file, 0, static_cast<off_t>(bytes));
    unlink(name.c_str());
    if (error == 0) return map(file, 0, bytes, PROT_READ | PROT_WRITE);
    close(file);
    throw RunError("the judge cannot keep its tensors in {} ({}); set TMPDIR to a larger disk",
                   folder.string(), std::strerror(error));
  }

  /// Closes the file.
  void* map(int file, uint64_t offset, size_t bytes, int access) {
    void* data = mmap(nullptr, bytes, access, MAP_SHARED, file, static_cast<off_t>(offset));
    const int error = errno;
    close(file);
    if (data == MAP_FAILED) throw RunError("cannot map a tensor's file: {}", std::strerror(error));
    std::call_once(trimming_, [this] { std::thread([this] { trim_for_ever(); }).detach(); });
    return add({.data = data, .bytes = bytes, .in_file = true});
  }

  static void release(void* data) {
    Pager& pager = get();
    const std::scoped_lock lock(pager.mutex_);
    const auto block = pager.blocks_.extract(data);
    if (block && block.mapped().in_file) {
      munmap(data, block.mapped().bytes);
      return;
    }
    if (!block) return c10::free_cpu(data);
    pager.in_memory_ -= block.mapped().bytes;
    pager.idle_.push_back(block.mapped());
    pager.free_idle();
  }

  int64_t exchange_budget(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const int64_t earlier = budget.exchange(bytes);
    free_idle();
    return earlier;
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
    bool in_file = false;
  };

  Pager() { c10::SetCPUAllocator(this, /*priority=*/1); }

  // A freed block is used again, since a new one would take a fault for each of its pages.
  void* in_memory(size_t bytes) {
    std::unique_lock lock(mutex_);
    const auto fits = [&](const Block& each) {
      return bytes <= each.bytes && each.bytes <= bytes + bytes / 4;
    };
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), fits);
    const Block block =
        found == idle_.rend() ? Block{.data = c10::alloc_cpu(bytes), .bytes = bytes} : *found;
    if (found != idle_.rend()) idle_.erase(std::next(found).base());
    lock.unlock();
    return add(block);
  }

  // The oldest, until the rest is within its share and within the budget.
  void free_idle() {
    int64_t excess = -std::min(budget / kKeptForReuse, budget - static_cast<int64_t>(in_memory_));
    for (const Block& each : idle_) excess += static_cast<int64_t>(each.bytes);
    for (; excess > 0 && !idle_.empty(); idle_.pop_front()) {
      excess -= static_cast<int64_t>(idle_.front().bytes);
      c10::free_cpu(idle_.front().data);
    }
  }

  void* add(const Block& block) {
    const std::scoped_lock lock(mutex_);
    if (!block.in_file) in_memory_ += block.bytes;
    free_idle();
    return blocks_.emplace(block.data, block).first->first;
  }

  // Dropping the pages of a shared mapping loses nothing, even while another thread writes to it.
  [[noreturn]] void trim_for_ever() {
    for (int64_t least = resident_file_bytes();; std::this_thread::sleep_for(kTrimInterval)) {
      if (budget == 0 || resident_file_bytes() < least + budget / kResidentOfFiles) continue;
      const std::scoped_lock lock(mutex_);
      for (const auto& [data, block] : blocks_) {
        if (block.in_file) madvise(data, block.bytes, MADV_DONTNEED);
      }
      least = std::min(least, resident_file_bytes());
    }
  }

  std::mutex mutex_;
  std::map<void*, Block> blocks_;
  std::deque<Block> idle_;
  std::atomic<size_t> in_memory_ = 0;
  std::once_flag trimming_;
};

std::atomic<bool> has_paged = false;

size_t bytes_for(at::IntArrayRef shape, at::ScalarType dtype) {
  return c10::multiply_integers(shape) * c10::elementSize(dtype);
}

}  // namespace

Paging::Paging(int64_t budget) : earlier_budget_(Pager::get().exchange_budget(budget)) {
  has_paged = true;
}

Paging::~Paging() { Pager::get().exchange_budget(earlier_budget_); }

at::Tensor lasting_empty(at::IntArrayRef shape, at::ScalarType dtype) {
  const size_t bytes = bytes_for(shape, dtype);
  if (!has_paged || Pager::get().keeps_lasting(bytes)) return at::empty(shape, dtype);
  return at::from_blob(Pager::get().in_new_file(bytes), shape, Pager::release, dtype);
}

at::Tensor lasting_copy(const at::Tensor& tensor, at::ScalarType dtype) {
  return lasting_empty(tensor.sizes(), dtype).copy_(tensor);
}

at::Tensor map_if_large(const Path& file, uint64_t offset, at::IntArrayRef shape,
                        at::ScalarType dtype) {
  const size_t bytes = bytes_for(shape, dtype);
  if (!has_paged || !Pager::get().pages(bytes) || offset % c10::elementSize(dtype) != 0 ||
      Pager::get().keeps_lasting(std::filesystem::file_size(file))) {
    return {};
  }
  const uint64_t before = offset % sysconf(_SC_PAGESIZE);
  void* data = Pager::get().map(open(file.c_str(), O_RDONLY | O_CLOEXEC), offset - before,
                                before + bytes, PROT_READ);
  return at::from_blob(
      static_cast<char*>(data) + before, shape, [data](void*) { Pager::release(data); }, dtype);
}

}  // namespace twinstep
