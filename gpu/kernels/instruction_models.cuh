// What the PTX instructions of instructions.cuh compute, in plain C++. The host device runs these
// in their place, and self_test.cu compares the two on a GPU.
#include "fragments.cuh"
#include "numbers.cuh"

template <typename T>
__device__ __forceinline__ float half_of(unsigned pair, int half) {
  return float(T::from_bits(pair >> 16 * half));
}

template <typename T>
__device__ __forceinline__ unsigned pair_of(float low, float high) {
  return T(low).bits | unsigned(T(high).bits) << 16;
}

// A float has over twice the precision of either format, so rounding twice does no harm.
template <typename T>
static __device__ unsigned model_add_pairs(unsigned a, unsigned b) {
  return pair_of<T>(half_of<T>(a, 0) + half_of<T>(b, 0), half_of<T>(a, 1) + half_of<T>(b, 1));
}

template <typename T>
static __device__ unsigned model_multiply_pairs(unsigned a, unsigned b) {
  return pair_of<T>(half_of<T>(a, 0) * half_of<T>(b, 0), half_of<T>(a, 1) * half_of<T>(b, 1));
}

// Leaves each lane's result in its `c`. PTX does not define the order or rounding of the sums.
template <typename T>
static __device__ void model_mma(Fragments* lanes) {
  float a[16][16], b[16][8], c[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) c[g + 8 * (i / 2)][2 * t + i % 2] = lanes[lane].c.at[i];
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 4; ++i) {
        a[g + 8 * (i % 2)][2 * t + 8 * (i / 2) + half] = half_of<T>(lanes[lane].a[i], half);
      }
      for (int i = 0; i < 2; ++i) b[2 * t + 8 * i + half][g] = half_of<T>(lanes[lane].b[i], half);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) lanes[lane].c.at[i] = c[g + 8 * (i / 2)][2 * t + i % 2];
  }
}
