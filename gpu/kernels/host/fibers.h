// Stacks for a block's threads, and switching between them.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <vector>

#include "faults.h"

namespace host {

constexpr Size kStackBytes = 64 * 1024;
static const Size kPage = sysconf(_SC_PAGESIZE);

static Size whole_pages(Size bytes) { return (bytes + kPage - 1) / kPage * kPage; }

// Zeroed pages with `guard` bytes on each side that cannot be touched.
static char* map_guarded(Size bytes, Size guard) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = static_cast<char*>(mmap(nullptr, bytes + 2 * guard, PROT_NONE, flags, -1, 0));
  if (start == MAP_FAILED || mprotect(start + guard, bytes, PROT_READ | PROT_WRITE)) {
    fail(nullptr, "the host has no memory left for it");
  }
  return start + guard;
}

// A thread that meets no barrier returns its stack before the next one starts.
class Stacks {
 public:
  char* take() {
    if (free_.empty()) free_.push_back(all_.emplace_back(map_guarded(kStackBytes, kPage)));
    char* stack = free_.back();
    free_.pop_back();
    return stack;
  }
  void give_back(char* stack) { free_.push_back(stack); }
  void reclaim_all() { free_ = all_; }

 private:
  std::vector<char*> all_, free_;
};

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call, which would be most of the cost of an mma.
using Context = void*;
extern "C" void switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

static void prepare_context(Context& context, char* stack, void (*entry)()) {
  // Six registers, the address to return to, and a slot that aligns the stack as after a call.
  void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(entry);
  frame[7] = nullptr;
  context = frame;
}

#else

using Context = ucontext_t;
static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void prepare_context(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, entry, 0);
}

#endif

}  // namespace host
