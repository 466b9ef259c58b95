// The 16-bit floats, converted with integer arithmetic: NVRTC then needs no CUDA headers, and
// the host build runs the very code that the GPU does. Narrowing rounds to nearest, ties to even.

__device__ __forceinline__ unsigned shift_right_rounded(unsigned bits, unsigned by) {
  return (bits + (1u << (by - 1)) - 1u + ((bits >> by) & 1u)) >> by;
}

// kOne is the bits of 1, and kUnitLastPlace those of the first number whose last place is 1.
template <typename T>
struct Bits16 {
  unsigned short bits;

  __device__ __forceinline__ static T from_bits(unsigned low_half) {
    T value;
    value.bits = low_half;
    return value;
  }
};

struct BFloat16 : Bits16<BFloat16> {
  static constexpr unsigned kOne = 0x3f80u, kUnitLastPlace = 0x4300u;

  BFloat16() = default;
  __device__ __forceinline__ explicit BFloat16(float value) {
    const unsigned wide = __float_as_uint(value);
    const bool is_nan = (wide & 0x7fffffffu) > 0x7f800000u;
    bits = is_nan ? 0x7fc0u : shift_right_rounded(wide, 16);
  }

  __device__ __forceinline__ explicit operator float() const {
    return __uint_as_float(unsigned(bits) << 16);
  }
};

struct Half : Bits16<Half> {
  static constexpr unsigned kOne = 0x3c00u, kUnitLastPlace = 0x6400u;

  Half() = default;
  __device__ __forceinline__ explicit Half(float value) {
    const unsigned size = __float_as_uint(value) & 0x7fffffffu;
    const unsigned exponent = size >> 23;
    unsigned narrow = 0;
    if (size > 0x7f800000u) {
      narrow = 0x7e00u;
    } else if (exponent >= 127 + 16) {
      narrow = 0x7c00u;
    } else if (exponent >= 127 - 14) {
      narrow = shift_right_rounded(size - ((127u - 15u) << 23), 13);
    } else if (exponent >= 127 - 25) {
      narrow = shift_right_rounded((size & 0x7fffffu) | 0x800000u, 126 - exponent);
    }
    bits = ((__float_as_uint(value) >> 16) & 0x8000u) | narrow;
  }

  __device__ __forceinline__ explicit operator float() const {
    const unsigned size = bits & 0x7fffu;
    unsigned wide = (size << 13) + ((127u - 15u) << 23);
    if (size >= 0x7c00u) wide = (size << 13) | 0x7f800000u;
    if (size < 0x0400u) wide = __float_as_uint(float(size) / 16777216.0f);
    return __uint_as_float((unsigned(bits & 0x8000u) << 16) | wide);
  }
};

template <typename T>
struct Accumulator {
  using type = T;
};
template <>
struct Accumulator<Half> {
  using type = float;
};
template <>
struct Accumulator<BFloat16> {
  using type = float;
};
