// Two decoders of the 2-bit format, on tiled bytes. docs/moe.md describes it.
#include "instructions.cuh"
#include "items.cuh"

// Rows that share a scale. One column's are 16 bytes in a row.
constexpr int kGroupRows = 64;

// Two groups share a byte of local scales.
__device__ __forceinline__ unsigned nibble(unsigned byte, unsigned group) {
  return byte >> (group % 2 ? 0 : 4) & 15;
}

// One column of one expert's matrix of [depth, width].
template <typename T>
struct Wint2Column {
  const unsigned char *bytes, *local_scales;
  float code_scale, code_offset;
  T super_scale;
};

template <typename T>
struct Wint2Matrices {
  const unsigned char *weight, *local_scale;
  const float *code_scale, *code_zp;
  const T* super_scale;
  int depth, width;

  __device__ __forceinline__ Wint2Column<T> column(Index expert, Index n) const {
    const Index at = expert * width + n;
    return {weight + at / 8 * 2 * depth + n % 8 * 16,
            local_scale + expert * (depth / 128) * width + n, code_scale[at],
            __fadd_rn(code_zp[at], 0.5f), super_scale[at]};
  }

  __device__ __forceinline__ const unsigned char* bytes(const Wint2Column<T>& c,
                                                        unsigned group) const {
    return c.bytes + group * 128;
  }

  __device__ __forceinline__ const unsigned char* local_scales(const Wint2Column<T>& c,
                                                               unsigned group) const {
    return c.local_scales + Index(group / 2) * width;
  }

  // The plain decoder: W[k] of a column, a step of the format at a time.
  __device__ float at(const Wint2Column<T>& c, int k) const {
    const int group = k / kGroupRows, v = k % kGroupRows / 8, u = k % 8 / 2, w = k % 2;
    const int p = 16 * u + 2 * v + w;
    const int code = __float2int_rd(__fmaf_rn(bytes(c, group)[p / 4], c.code_scale, c.code_offset));
    const int q = (code >> (9 - 3 * (p % 4)) & 63) - 32;
    const unsigned m = nibble(*local_scales(c, group), group);
    return float(T(float(q) * float(T(float(m) * float(c.super_scale)))));
  }
};

// A pair of small integers as floats, less `bias`, with no conversion instruction: the integers
// go into the mantissas of a number whose last place is 1.
template <typename T>
__device__ __forceinline__ unsigned integer_pairs(unsigned fields, unsigned mask, unsigned bias) {
  const unsigned based = mask_and_set(fields, mask * 0x10001u, T::kUnitLastPlace * 0x10001u);
  return add_pairs<T>(based, (0x8000u | T::kUnitLastPlace | bias) * 0x10001u);
}

// A group's scale, in both halves.
template <typename T>
__device__ __forceinline__ unsigned scale_pair(const Wint2Column<T>& c, unsigned m) {
  return multiply_pairs<T>(integer_pairs<T>(m * 0x10001u, 15, 0), c.super_scale.bits * 0x10001u);
}

// The fast decoder takes a group's 64 rows in 8 slices of 4 pairs. The first row of a pair is
// this one, and the second lies two below it: those come from the same window of two codes.
__device__ constexpr int row_of_pair(int slice, int pair) {
  return 16 * (slice / 2) + 8 * (pair / 2) + 4 * (slice % 2) + pair % 2;
}

template <typename T>
__device__ __forceinline__ unsigned code_of(const Wint2Column<T>& c, unsigned word, int byte) {
  // 2^23 + b has b for its mantissa. The low byte of `base` is not picked. It varies only to keep
  // `base` in a register; otherwise the selector goes there, at a move for each byte.
  const unsigned base = 0x4b000000u | threadIdx.x % 256;
  const float b = __uint_as_float(__byte_perm(word, base, 0x7650 + byte)) - 8388608.0f;
  return __float2int_rd(__fmaf_rn(b, c.code_scale, c.code_offset));
}

template <typename T>
__device__ __forceinline__ void decode_slice(const Wint2Column<T>& c, uint4 bytes, unsigned scale,
                                             int slice, unsigned (&pairs)[4]) {
  const unsigned first = slice % 2 ? bytes.z : bytes.x, second = slice % 2 ? bytes.w : bytes.y;
  const unsigned codes =
      __byte_perm(code_of(c, first, slice / 2), code_of(c, second, slice / 2), 0x5410);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = multiply_pairs<T>(integer_pairs<T>(codes >> (9 - 3 * i), 63, 32), scale);
  }
}
