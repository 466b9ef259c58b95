// Judges each load and store of a checked kernel. The compiler's sanitizer passes insert the calls
// at the end of this file; their own run-time libraries are not linked.
#include "regions.h"

namespace host {

class Accesses {
 public:
  // The running thread's stack.
  const char* stack = nullptr;

  void begin(const Kernel& kernel, const Argument* arguments, bool at_end,
             unsigned long long* values) {
    copy_arrays(kernel, arguments, at_end, values, regions_);
    Library library = own_library();
    shared_history_.resize(library.shared.bytes);
    library.shared.history = shared_history_.data();
    regions_.push_back(library.shared);
    regions_.push_back(library.image);
    last_ = &regions_.back();
    launch_time_ = time_;
  }

  void end() {
    for (Region& region : regions_) release(region);
    regions_.clear();
    block_at_.clear();
    overwrite_.size = 0;
  }

  void begin_block() {
    pass_barrier();
    block_time_ = time_;
    const Region& shared = regions_.end()[-2];
    if (shared_is_used_) std::memset(shared.start, kPoison, shared.bytes);
    shared_is_used_ = false;
  }

  void pass_barrier() {
    ++time_;
    block_at_.push_back(now.block);
  }

  void check(const char* address, Size size, bool is_write, const void* code) {
    if (Size(address - stack) < kStackBytes) return;
    if (!last_->holds(address, size)) last_ = &region_of(address, size, is_write, code);
    if (is_write && !last_->is_writable) fail(code, "it wrote to %s, which is const", last_->name);
    if (last_->history) track(*last_, address - last_->start, size, is_write, code);
  }

  // Threads may write one value to one place, so such a race is judged once the value is there.
  void settle() {
    const Overwrite& o = overwrite_;
    if (o.size && std::memcmp(o.before, o.region->start + o.offset, o.size)) {
      fail_race(*o.region, o.offset, "wrote", o.other, "wrote", o.code);
    }
    overwrite_.size = 0;
  }

  void require_outputs_written() const {
    for (const Region& region : regions_) {
      for (Size i = 0; region.role == kWholeOutput && region.history && i < region.bytes; ++i) {
        if (!region.history[i].write.time) {
          fail(nullptr, "no thread wrote byte %zu of %s, an output", i, region.name);
        }
      }
    }
  }

  [[noreturn]] void fail_outside(const char* address, const char* did, const void* code) const {
    const auto nearer = [&](const Region& a, const Region& b) {
      return a.distance(address) < b.distance(address);
    };
    const Region& near = *std::min_element(regions_.begin(), regions_.end() - 1, nearer);
    if (near.distance(address) > kGuardBytes) {
      fail(code, "out of bounds: it %s an address that is near none of its arrays", did);
    }
    fail(code, "out of bounds: it %s byte %td of %s, which has %zu", did, address - near.start,
         near.name, near.bytes);
  }

 private:
  struct Overwrite {
    const Region* region;
    Size offset, size;
    Touch other;
    const void* code;
    char before[16];
  };

  Region& region_of(const char* address, Size size, bool is_write, const void* code) {
    for (Region& region : regions_) {
      if (region.holds(address, size)) return region;
      if (region.holds(address, 1)) address = region.start + region.bytes;
    }
    fail_outside(address, is_write ? "wrote" : "read", code);
  }

  // Nothing orders the blocks of a grid, and only a barrier orders the threads of a block.
  bool is_unordered(const Region& region, Touch touch) const {
    if (touch.time == time_) return touch.thread != now.thread;
    return !region.is_shared && touch.time && touch.time < block_time_;
  }

  void track(const Region& region, Size offset, Size size, bool is_write, const void* code) {
    const Touch mine{time_, std::uint64_t(now.thread)};
    const std::uint64_t born = region.is_shared ? block_time_ : 1;
    shared_is_used_ |= region.is_shared;
    if (is_write) settle();
    for (Size i = offset; i < offset + size; ++i) {
      History& byte = region.history[i];
      const bool follows_write = is_unordered(region, byte.write);
      if (!is_write) {
        if (follows_write) fail_race(region, i, "read", byte.write, "wrote", code);
        if (region.role != kArray && byte.write.time < born) {
          fail(code, "poison: it read %s before any thread had written it", region.place(i));
        }
        byte.reads[is_unordered(region, byte.reads[0])] = mine;
        continue;
      }
      for (Touch read : byte.reads) {
        if (is_unordered(region, read)) fail_race(region, i, "wrote", read, "read", code);
      }
      if (follows_write && !overwrite_.size) {
        overwrite_ = {&region, i, std::min(offset + size - i, Size(16)), byte.write, code, {}};
        std::memcpy(overwrite_.before, region.start + i, overwrite_.size);
      }
      byte.write = mine;
    }
  }

  [[noreturn]] void fail_race(const Region& region, Size offset, const char* did, Touch other,
                              const char* other_did, const void* code) const {
    fail(code, "race: it %s %s, which thread %d of block %td %s with no barrier between", did,
         region.place(offset), int(other.thread), block_at_[other.time - launch_time_ - 1],
         other_did);
  }

  // The arrays, then shared memory, then the library.
  std::vector<Region> regions_;
  Region* last_ = nullptr;
  std::vector<History> shared_history_;
  bool shared_is_used_ = true;
  std::uint64_t time_ = 0, launch_time_ = 0, block_time_ = 0;
  std::vector<std::int64_t> block_at_;
  Overwrite overwrite_{};
};

static Accesses accesses;

}  // namespace host

#define CALLER static_cast<const char*>(__builtin_return_address(0)) - 1
#define ACCESS_HOOKS(kind, size)                                                                  \
  void __tsan_##kind##read##size(char* at) { host::accesses.check(at, size, false, CALLER); } \
  void __tsan_##kind##write##size(char* at) { host::accesses.check(at, size, true, CALLER); }
#define SIZED_HOOKS(size) ACCESS_HOOKS(, size) ACCESS_HOOKS(unaligned_, size)

extern "C" {

SIZED_HOOKS(1) SIZED_HOOKS(2) SIZED_HOOKS(4) SIZED_HOOKS(8) SIZED_HOOKS(16)

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(char* at, host::Size size) { host::accesses.check(at, size, false, CALLER); }
void __tsan_write_range(char* at, host::Size size) { host::accesses.check(at, size, true, CALLER); }

// Clang copies and clears structs through these.
void* __tsan_memcpy(char* to, const char* from, host::Size size) {
  host::accesses.check(from, size, false, CALLER);
  host::accesses.check(to, size, true, CALLER);
  return std::memmove(to, from, size);
}
[[gnu::alias("__tsan_memcpy")]] void* __tsan_memmove(char*, const char*, host::Size);
void* __tsan_memset(char* to, int value, host::Size size) {
  host::accesses.check(to, size, true, CALLER);
  return std::memset(to, value, size);
}

struct SourceLocation {
  const char* file;
  std::uint32_t line, column;
};
struct TypeDescriptor {
  std::uint16_t kind, info;
  char name[1];
};
struct MismatchData {
  SourceLocation place;
  const TypeDescriptor* type;
  unsigned char log_alignment;
};
struct BoundsData {
  SourceLocation place;
  const TypeDescriptor* array;
};

void __ubsan_handle_type_mismatch_v1(const MismatchData* data, std::uintptr_t address) {
  const unsigned alignment = 1u << data->log_alignment;
  host::fail(CALLER, "misaligned: a %s needs a multiple of %u bytes, and this one is %u past",
             data->type->name, alignment, unsigned(address % alignment));
}

void __ubsan_handle_out_of_bounds(const BoundsData* data, std::uintptr_t index) {
  host::fail(CALLER, "out of bounds: index %d in %s", int(index), data->array->name);
}

}  // extern "C"
