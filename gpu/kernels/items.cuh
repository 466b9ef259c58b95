// A grid-stride loop, so that any launch covers any number of items.
using Index = long long;

#define FOR_EACH_ITEM(i, count)                                            \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
       i += Index(gridDim.x) * blockDim.x)
