// The grouped GEMM on tensor cores. Depth and width are multiples of 128.
//
// Weights are the mma's A, of 16 rows, and tokens its B, of 8 columns, so that few tokens waste
// little. A sum does not care in which order K comes, as long as both operands agree. So each lane
// takes a whole group of 64 rows, which for 2-bit weights is one 16-byte load, and the four lanes
// that share a column take the four groups of a step. The tokens are rearranged to match.
#include "tiles.cuh"
#include "wint2.cuh"

constexpr int kThreads = kBlockColumns, kLaneColumns = 4, kStepGroups = kStepRows / kGroupRows;
constexpr int kMmaTokens = 8;

// A step of a tile's rows in chunks of 8 values: [chunk of the group][token * 4 + group]. A warp
// reads neighbours, and the odd length spreads its writes over the banks too.
using Stage = uint4[kGroupRows / 8][kTileRows * kStepGroups + 1];

__device__ __forceinline__ unsigned low_halves(unsigned a, unsigned b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ unsigned high_halves(unsigned a, unsigned b) {
  return __byte_perm(a, b, 0x7632);
}

// A lane's columns of 2-bit weights. A warp's load covers 512 bytes in a row.
template <typename T>
struct Wint2Lane {
  struct Group {
    uint4 bytes[kLaneColumns];
    // Untouched until they are needed, or the loads would be waited for at once.
    unsigned local_scales[kLaneColumns];
  };

  Wint2Matrices<T> matrices;
  Wint2Column<T> columns[kLaneColumns];

  __device__ static constexpr int column(int lane, int j) { return lane / 4 + 8 * j; }

  __device__ __forceinline__ void seek(Index expert, Index first, int lane) {
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      columns[j] = matrices.column(expert, first + column(lane, j));
    }
  }

  __device__ __forceinline__ Group load(unsigned group, bool exists) const {
    Group loaded{};
    const unsigned char* bytes = matrices.bytes(columns[0], group);
#pragma unroll
    for (int j = 0; j < kLaneColumns && exists; ++j) {
      // All addresses follow from the first column's, which saves registers.
      loaded.bytes[j] = *reinterpret_cast<const uint4*>(bytes + j * 2 * matrices.depth);
      loaded.local_scales[j] = matrices.local_scales(columns[0], group)[8 * j];
    }
    return loaded;
  }

  __device__ __forceinline__ void pairs(const Group& group, int slice,
                                        unsigned (&out)[kLaneColumns][4]) const {
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      // A lane's groups are all odd or all even, as it is itself.
      const unsigned scale = scale_pair(columns[j], nibble(group.local_scales[j], threadIdx.x));
      decode_slice(columns[j], group.bytes[j], scale, slice, out[j]);
    }
  }
};

// The same for row-major 16-bit weights, which are loaded as they are needed.
template <typename T>
struct DenseLane {
  // Its first row, or null.
  using Group = const T*;

  const T* weight;
  int depth, width;
  const T* top;

  __device__ static constexpr int column(int lane, int j) { return lane / 4 * kLaneColumns + j; }

  __device__ __forceinline__ void seek(Index expert, Index first, int lane) {
    top = weight + expert * depth * width + first + column(lane, 0);
  }

  __device__ __forceinline__ Group load(int group, bool exists) const {
    return exists ? top + Index(group) * kGroupRows * width : nullptr;
  }

  __device__ __forceinline__ void pairs(Group group, int slice,
                                        unsigned (&out)[kLaneColumns][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint2 upper{}, lower{};
      if (group) {
        upper = *reinterpret_cast<const uint2*>(group + row_of_pair(slice, i) * width);
        lower = *reinterpret_cast<const uint2*>(group + (row_of_pair(slice, i) + 2) * width);
      }
      out[0][i] = low_halves(upper.x, lower.x);
      out[1][i] = high_halves(upper.x, lower.x);
      out[2][i] = low_halves(upper.y, lower.y);
      out[3][i] = high_halves(upper.y, lower.y);
    }
  }
};

// What lies past the tile's rows or past K is staged as zeros, and never read.
template <int kTokens, typename T>
__device__ __forceinline__ void stage_step(const Share<T>& share, int depth, int step,
                                           Stage& stage) {
  constexpr int kChunks = kStepRows / 8;
  const int chunk = threadIdx.x % kChunks, k = step * kStepRows + chunk * 8;
#pragma unroll
  for (int pass = 0; pass < kTokens * kChunks / kThreads; ++pass) {
    const int token = pass * (kThreads / kChunks) + threadIdx.x / kChunks;
    uint4 v{};
    if (token < share.rows && k < depth) {
      v = *reinterpret_cast<const uint4*>(share.x + token * depth + k);
    }
    // Values two apart make a pair, as in row_of_pair.
    stage[chunk % 8][token * kStepGroups + chunk / 8] = {
        low_halves(v.x, v.y), high_halves(v.x, v.y), low_halves(v.z, v.w), high_halves(v.z, v.w)};
  }
}

template <int kBatches, typename T, typename Lane>
__device__ __forceinline__ void multiply_step(const Lane& weights,
                                              const typename Lane::Group& group, const Stage& stage,
                                              Sums (&sums)[kLaneColumns / 2][kBatches]) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int slice = 0; slice < 8; ++slice) {
    unsigned a[kLaneColumns][4];
    weights.pairs(group, slice, a);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const uint4 x = stage[row_of_pair(slice, i) / 8][batch * kWarpSize + lane];
        const unsigned b0 = slice % 2 ? x.z : x.x, b1 = slice % 2 ? x.w : x.y;
#pragma unroll
        for (int j = 0; j < kLaneColumns; j += 2) {
          Sums& c = sums[j / 2][batch];
          c = mma<T>({{a[j][i], a[j + 1][i], a[j][i + 1], a[j + 1][i + 1]}, {b0, b1}, c});
        }
      }
    }
  }
}

// Each weight is decoded once for up to kBatches * 8 tokens.
template <int kBatches, typename T, typename Lane>
__device__ __forceinline__ void multiply_share(const Share<T>& share, int depth, int width,
                                               Lane& weights, Stage& stage) {
  const int lane = threadIdx.x % kWarpSize;
  const int first_column = share.first_column + (threadIdx.x - lane);
  const int end_group = smaller(share.end_step * kStepGroups, depth / kGroupRows);
  const auto load = [&](int step) {
    const int group = step * kStepGroups + lane % 4;
    return weights.load(group, group < end_group);
  };
  weights.seek(share.expert, first_column, lane);
  Sums sums[kLaneColumns / 2][kBatches] = {};
  auto next = load(share.first_step);
  for (int step = share.first_step; step < share.end_step; ++step) {
    stage_step<kBatches * kMmaTokens>(share, depth, step, stage);
    // The next weights are on their way while these are decoded.
    const auto group = next;
    next = load(step + 1);
    __syncthreads();  // The stage is filled.
    multiply_step<kBatches, T>(weights, group, stage, sums);
    __syncthreads();  // The stage is free.
  }
#pragma unroll
  for (int j = 0; j < kLaneColumns; ++j) {
#pragma unroll
    for (int i = 0; i < 2 * kBatches; ++i) {
      const int token = i / 2 * kMmaTokens + lane % 4 * 2 + i % 2;
      const int at = token * width + first_column + Lane::column(lane, j);
      if (token < share.rows) share.sums[at] = sums[j / 2][i / 2].at[j % 2 * 2 + i % 2];
    }
  }
}

template <typename T, typename Lane>
__device__ __forceinline__ void multiply(const Shares<T>& shares, Lane weights) {
  __shared__ Stage stage;
  for (Index item = blockIdx.x; item < shares.count(); item += gridDim.x) {
    const Share<T> share = shares[item];
    if (share.rows <= kMmaTokens) {
      multiply_share<1>(share, shares.depth, shares.width, weights, stage);
    } else if (share.rows <= 2 * kMmaTokens) {
      multiply_share<2>(share, shares.depth, shares.width, weights, stage);
    } else {
      multiply_share<4>(share, shares.depth, shares.width, weights, stage);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    wint2_gemm(const T* x, const Tile* tiles, const Index* tile_count, Index slots_wanted,
               int depth, int width, float* partials, const unsigned char* weight,
               const unsigned char* local_scale, const float* code_scale, const float* code_zp,
               const T* super_scale) {
  const Wint2Matrices<T> w{weight, local_scale, code_scale, code_zp, super_scale, depth, width};
  multiply<T>({x, tiles, *tile_count, slots_wanted, depth, width, partials}, Wint2Lane<T>{w});
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    dense_gemm(const T* x, const Tile* tiles, const Index* tile_count, Index slots_wanted,
               int depth, int width, float* partials, const T* weight) {
  multiply<T>({x, tiles, *tile_count, slots_wanted, depth, width, partials},
              DenseLane<T>{weight, depth, width});
}
