// Runs each instruction and its model on the same registers, in one warp.
#include "instruction_models.cuh"
#include "instructions.cuh"

// As in self_test.py.
struct Results {
  Sums mma;
  unsigned add_pairs, multiply_pairs, mask_and_set;
};

template <typename T>
__global__ void run_instructions(const Fragments* given, Results* real, Results* modelled) {
  __shared__ Fragments lanes[kWarpSize];
  const Fragments mine = lanes[threadIdx.x] = given[threadIdx.x];
  const unsigned x = mine.a[0], y = mine.a[1], z = mine.a[2];
  real[threadIdx.x] = {mma<T>(mine), add_pairs<T>(x, y), multiply_pairs<T>(x, y),
                       mask_and_set(x, y, z)};
  __syncthreads();
  if (threadIdx.x == 0) model_mma<T>(lanes);
  __syncthreads();
  modelled[threadIdx.x] = {lanes[threadIdx.x].c, model_add_pairs<T>(x, y),
                           model_multiply_pairs<T>(x, y), (x & y) | z};
}
