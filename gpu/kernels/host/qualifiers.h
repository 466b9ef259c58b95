// Enough of CUDA for numbers.cuh, which both the kernels and the runtime include.
#define __device__

__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
__forceinline__ unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}
