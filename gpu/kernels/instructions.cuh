// The PTX instructions that kernels use, for T of Half or BFloat16. They need sm_80.
#include "fragments.cuh"
#include "numbers.cuh"

#ifdef __CUDA_ARCH__

template <typename T>
__device__ Sums mma(Fragments f);
template <typename T>
__device__ unsigned fma_pairs(unsigned a, unsigned b, unsigned c);

#define DEFINE_INSTRUCTIONS(T, ptx_type)                                                       \
  template <>                                                                                  \
  __device__ __forceinline__ Sums mma<T>(Fragments f) {                                        \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ptx_type "." ptx_type ".f32 "        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                 : "+f"(f.c.at[0]), "+f"(f.c.at[1]), "+f"(f.c.at[2]), "+f"(f.c.at[3])          \
                 : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "r"(f.b[0]),            \
                   "r"(f.b[1]));                                                               \
    return f.c;                                                                                \
  }                                                                                            \
  template <>                                                                                  \
  __device__ __forceinline__ unsigned fma_pairs<T>(unsigned a, unsigned b, unsigned c) {       \
    asm("fma.rn." ptx_type "x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));           \
    return a;                                                                                  \
  }
DEFINE_INSTRUCTIONS(Half, "f16")
DEFINE_INSTRUCTIONS(BFloat16, "bf16")

// Before sm_90, fma is all that bfloat16 has. Adding -0 changes no product, not even a zero's sign.
template <typename T>
__device__ __forceinline__ unsigned add_pairs(unsigned a, unsigned b) {
  return fma_pairs<T>(a, T::kOne * 0x10001u, b);
}

template <typename T>
__device__ __forceinline__ unsigned multiply_pairs(unsigned a, unsigned b) {
  return fma_pairs<T>(a, b, 0x80008000u);
}

// One lop3. A compiler makes two of it, since an instruction can hold only one constant.
__device__ __forceinline__ unsigned mask_and_set(unsigned x, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(x) : "r"(x), "r"(mask), "r"(set));
  return x;
}

#else

using host::add_pairs;
using host::mma;
using host::multiply_pairs;

__forceinline__ unsigned mask_and_set(unsigned x, unsigned mask, unsigned set) {
  return (x & mask) | set;
}

#endif
