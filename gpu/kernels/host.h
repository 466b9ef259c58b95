// Lets a host C++ compiler build a CUDA source. Grids and blocks have one dimension.
// Blocks run one after another. The threads of a block are fibers that switch at __syncthreads().
#if defined(__APPLE__)
#define _XOPEN_SOURCE 700
#endif
#include <ucontext.h>

#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__ static
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local

// CUDA has an overload for float, which the C library's global one lacks.
using std::sqrt;

struct HostIndex {
  unsigned x;
};
static thread_local HostIndex threadIdx, blockIdx, blockDim, gridDim;

static inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

static inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

namespace host {

constexpr std::size_t kStackBytes = 64 * 1024;

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  bool finished;
};

static thread_local ucontext_t scheduler;
static thread_local Fiber* running;
static thread_local std::function<void()> thread_body;
static thread_local bool diverged;

static void fiber_main() {
  thread_body();
  running->finished = true;
}

static void resume(Fiber& fiber, unsigned thread) {
  threadIdx.x = thread;
  running = &fiber;
  swapcontext(&scheduler, &fiber.context);
  running = nullptr;
}

static void start(Fiber& fiber, unsigned thread) {
  if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
  fiber.finished = false;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.get();
  fiber.context.uc_stack.ss_size = kStackBytes;
  fiber.context.uc_link = &scheduler;
  makecontext(&fiber.context, fiber_main, 0);
  resume(fiber, thread);
}

static void run_block(std::vector<Fiber>& fibers) {
  start(fibers[0], 0);
  if (fibers[0].finished) {
    // Thread 0 met no barrier, so no thread may: the rest need no fibers.
    for (threadIdx.x = 1; threadIdx.x < blockDim.x; ++threadIdx.x) thread_body();
    return;
  }
  for (unsigned thread = 1; thread < blockDim.x; ++thread) start(fibers[thread], thread);
  for (;;) {
    for (const Fiber& fiber : fibers) diverged |= fiber.finished != fibers[0].finished;
    if (diverged || fibers[0].finished) return;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) resume(fibers[thread], thread);
  }
}

template <typename... Params, std::size_t... I>
static void set_body(void (*kernel)(Params...), void** args, std::index_sequence<I...>) {
  thread_body = [=] { kernel(*static_cast<Params*>(args[I])...); };
}

// Returns null, or what went wrong.
template <typename... Params>
static const char* launch(void (*kernel)(Params...), int blocks, int threads, int count,
                          void** args, const std::size_t* sizes) {
  if (blocks < 1 || threads < 1 || threads > 1024) return "invalid launch configuration";
  if (count != sizeof...(Params)) return "wrong number of arguments";
  for (std::size_t size : {sizeof(Params)...}) {
    if (size != *sizes++) return "an argument's size differs from its parameter's";
  }
  set_body(kernel, args, std::index_sequence_for<Params...>{});
  gridDim.x = blocks;
  blockDim.x = threads;
  diverged = false;
  std::vector<Fiber> fibers(threads);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !diverged; ++blockIdx.x) run_block(fibers);
  return diverged ? "only some threads of a block reached __syncthreads()" : nullptr;
}

}  // namespace host

static inline void __syncthreads() {
  if (host::running) {
    swapcontext(&host::running->context, &host::scheduler);
  } else {
    host::diverged = true;
  }
}

#define HOST_ENTRY(symbol, ...)                                                     \
  extern "C" const char* symbol(int blocks, int threads, int count, void** args,    \
                                const std::size_t* sizes) {                         \
    return host::launch(&__VA_ARGS__, blocks, threads, count, args, sizes);         \
  }
