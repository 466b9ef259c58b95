// Coalescing a COO tensor. Indices are [dims, nnz] and are compared a coordinate at a time, never
// flattened, so neither the number of dimensions nor their product is limited.
#include "items.cuh"
#include "numbers.cuh"

// Flags each position of `order` (which sorts the indices) where a new index begins.
__global__ void mark_run_starts(const Index* indices, const Index* order, Index dims, Index nnz,
                                bool* starts_run) {
  FOR_EACH_ITEM(i, nnz) {
    bool differs = i == 0;
    for (Index d = 0; d < dims && !differs; ++d) {
      differs = indices[d * nnz + order[i]] != indices[d * nnz + order[i - 1]];
    }
    starts_run[i] = differs;
  }
}

// Adds up the rows of each run. One thread owns each sum and adds in the given order, without
// atomics, so every rank that holds the same entries gets the same bits.
template <typename T>
__global__ void sum_runs(const T* values, const Index* order, const Index* starts, Index runs,
                         Index nnz, Index width, T* sums) {
  using Sum = typename Accumulator<T>::type;
  FOR_EACH_ITEM(i, runs * width) {
    const Index run = i / width, column = i % width;
    const Index end = run + 1 < runs ? starts[run + 1] : nnz;
    Sum sum = Sum(values[order[starts[run]] * width + column]);
    for (Index entry = starts[run] + 1; entry < end; ++entry) {
      sum = Sum(sum + Sum(values[order[entry] * width + column]));
    }
    sums[i] = T(sum);
  }
}

// For each of `count` fences, given as [count, dims], how many sorted indices come before it.
__global__ void count_indices_below(const Index* indices, Index dims, Index nnz,
                                    const Index* fences, Index count, Index* below) {
  FOR_EACH_ITEM(i, count) {
    const Index* fence = fences + i * dims;
    Index low = 0, high = nnz;
    while (low < high) {
      const Index middle = low + (high - low) / 2;
      Index d = 0;
      while (d < dims && indices[d * nnz + middle] == fence[d]) ++d;
      if (d < dims && indices[d * nnz + middle] < fence[d]) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    below[i] = low;
  }
}
