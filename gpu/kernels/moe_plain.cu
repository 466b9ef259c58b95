// The plain grouped GEMM, a cross-check on moe_mma.cu: a thread takes one column of a tile.
#include "tiles.cuh"
#include "wint2.cuh"

// `column_of(expert, n)` gives a function from k to the weight.
template <typename T, typename ColumnOf>
__device__ __forceinline__ void multiply(const Shares<T>& shares, ColumnOf column_of) {
  for (Index item = blockIdx.x; item < shares.count(); item += gridDim.x) {
    const Share<T> share = shares[item];
    const Index n = share.first_column + threadIdx.x, depth = shares.depth;
    if (n >= shares.width) continue;
    const auto weight_at = column_of(share.expert, n);
    float sums[kTileRows] = {};
    const int end = smaller(share.end_step * kStepRows, depth);
    for (int k = share.first_step * kStepRows; k < end; ++k) {
      const float weight = weight_at(k);
      for (int r = 0; r < share.rows; ++r) sums[r] += float(share.x[r * depth + k]) * weight;
    }
    for (int r = 0; r < share.rows; ++r) share.sums[r * shares.width + n] = sums[r];
  }
}

template <typename T>
__global__ void wint2_gemm(const T* x, const Tile* tiles, const Index* tile_count,
                           Index slots_wanted, int depth, int width, float* partials,
                           const unsigned char* weight, const unsigned char* local_scale,
                           const float* code_scale, const float* code_zp, const T* super_scale) {
  const Wint2Matrices<T> w{weight, local_scale, code_scale, code_zp, super_scale, depth, width};
  multiply<T>({x, tiles, *tile_count, slots_wanted, depth, width, partials}, [=](Index e, Index n) {
    return [w, column = w.column(e, n)](int k) { return w.at(column, k); };
  });
}

template <typename T>
__global__ void dense_gemm(const T* x, const Tile* tiles, const Index* tile_count,
                           Index slots_wanted, int depth, int width, float* partials,
                           const T* weight) {
  multiply<T>({x, tiles, *tile_count, slots_wanted, depth, width, partials}, [=](Index e, Index n) {
    return [=](int k) { return float(weight[(e * depth + k) * width + n]); };
  });
}
