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

constexpr int kColumns = 16;

template <typename Sum, int kCount, typename T>
__device__ __forceinline__ void add_columns(const T* values, const Index* order, Index start,
                                            Index end, Index width, T* row) {
  Sum sums[kCount];
  const T* term = values + order[start] * width;
#pragma unroll
  for (int k = 0; k < kCount; ++k) sums[k] = Sum(term[k]);
  for (Index entry = start + 1; entry < end; ++entry) {
    term = values + order[entry] * width;
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] = Sum(sums[k] + Sum(term[k]));
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) row[k] = T(sums[k]);
}

// Adds up the rows of each run. One thread owns each sum and adds in the given order, without
// atomics, so every rank that holds the same entries gets the same bits. An item is `span` columns.
template <typename T>
__global__ void sum_runs(const T* __restrict__ values, const Index* order, const Index* starts,
                         Index runs, Index nnz, Index width, Index span, T* __restrict__ sums) {
  using Sum = typename Accumulator<T>::type;
  const Index items = (width + span - 1) / span;
  FOR_EACH_ITEM(i, runs * items) {
    const Index run = items == 1 ? i : i / items, first = (i - run * items) * span;
    const Index last = first + span < width ? first + span : width;
    const Index start = starts[run], end = run + 1 < runs ? starts[run + 1] : nnz;
    const T* head = values + order[start] * width;
    T* row = sums + run * width;
    if (end == start + 1) {
      for (Index column = first; column < last; ++column) row[column] = head[column];
      continue;
    }
    Index column = first;
    for (; column + kColumns <= last; column += kColumns) {
      add_columns<Sum, kColumns>(values + column, order, start, end, width, row + column);
    }
    for (; column < last; ++column) {
      add_columns<Sum, 1>(values + column, order, start, end, width, row + column);
    }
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
