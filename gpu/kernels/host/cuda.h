// The subset of CUDA that a host compiler builds. No system header is in reach, so a kernel that
// uses anything else does not compile.
#define __forceinline__ inline
#include "interface.h"
#include "qualifiers.h"

#pragma GCC poison asm __asm __asm__

#define __global__ static __attribute__((noinline))
#define __launch_bounds__(...)
// Nothing else is thread-local, which is how the runtime finds shared memory.
#define __shared__ static thread_local

#define threadIdx (host::thread_index())
#define blockIdx (host::block_index())
#define blockDim (host::block_size())
#define gridDim (host::grid_size())
#define __syncthreads() host::barrier(__FILE__, __LINE__, __PRETTY_FUNCTION__)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

__forceinline__ float sqrt(float x) { return __builtin_sqrtf(x); }
__forceinline__ double sqrt(double x) { return __builtin_sqrt(x); }
__forceinline__ float expf(float x) { return __builtin_expf(x); }
__forceinline__ float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
__forceinline__ float __fadd_rn(float a, float b) { return a + b; }
__forceinline__ float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Saturates, and gives 0 for NaN.
__forceinline__ int __float2int_rd(float x) {
  if (x >= -2147483648.0f && x < 2147483648.0f) return int(x) - (float(int(x)) > x);
  return x > 0 ? 2147483647 : x < 0 ? -2147483647 - 1 : 0;
}

// Each nibble of `selector` picks one of the eight bytes of y:x.
__forceinline__ unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)y << 32 | x;
  const auto pick = [=](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255); };
  return pick(0) | pick(1) << 8 | pick(2) << 16 | pick(3) << 24;
}

namespace host {

template <typename T>
constexpr Parameter kParameter{sizeof(T), false, false};
template <typename T>
constexpr Parameter kParameter<T*>{sizeof(T*), true, true};
template <typename T>
constexpr Parameter kParameter<const T*>{sizeof(T*), true, false};

template <auto kernel>
struct Entry;
template <typename... Params, void (*kernel)(Params...)>
struct Entry<kernel> {
  // Braces evaluate their list in order, which a call does not.
  struct Call {
    Call(Params... arguments) { kernel(arguments...); }
  };
  static void call(unsigned long long* values) { Call{*reinterpret_cast<Params*>(values++)...}; }
  static constexpr Parameter parameters[] = {kParameter<Params>..., {}};
  static constexpr Kernel described{call, parameters, sizeof...(Params)};
};

}  // namespace host

#define HOST_ENTRY(symbol, ...)                                                            \
  extern "C" [[gnu::visibility("default")]] bool symbol(const host::Launch* request,       \
                                                        host::Fault* fault) {              \
    return host::launch(host::Entry<&__VA_ARGS__>::described, *request, *fault);           \
  }
