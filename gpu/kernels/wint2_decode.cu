// Writes 2-bit matrices out as [experts, depth, width], with either decoder of the GEMM kernels.
#include "wint2.cuh"

template <typename T, bool kPlain>
__global__ void decode_matrices(const unsigned char* weight, const unsigned char* local_scale,
                                const float* code_scale, const float* code_zp, const T* super_scale,
                                Index experts, int depth, int width, T* out) {
  const Wint2Matrices<T> w{weight, local_scale, code_scale, code_zp, super_scale, depth, width};
  const Index groups = depth / kGroupRows;
  FOR_EACH_ITEM(i, experts * groups * width) {
    const int group = i / width % groups;
    const Wint2Column<T> column = w.column(i / width / groups, i % width);
    T* rows = out + i / width * kGroupRows * width + i % width;
    if constexpr (kPlain) {
      for (int k = 0; k < kGroupRows; ++k) {
        rows[k * width] = T(w.at(column, group * kGroupRows + k));
      }
    } else {
      const uint4 bytes = *reinterpret_cast<const uint4*>(w.bytes(column, group));
      const unsigned scale = scale_pair(column, nibble(*w.local_scales(column, group), group));
#pragma unroll
      for (int slice = 0; slice < 8; ++slice) {
        unsigned pairs[4];
        decode_slice(column, bytes, scale, slice, pairs);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          rows[row_of_pair(slice, pair) * width] = T::from_bits(pairs[pair]);
          rows[(row_of_pair(slice, pair) + 2) * width] = T::from_bits(pairs[pair] >> 16);
        }
      }
    }
  }
}
