// One lane's registers in mma.sync.aligned.m16n8k16, which computes A[16, 16] B[16, 8] + C[16, 8].
// A register of `a` or `b` is a pair of 16-bit floats, the first in its low half.
// With g = lane / 4 and t = lane % 4 (PTX ISA, "Matrix Fragments for mma.m16n8k16"):
//   a[i] is A[g + 8 (i % 2)][2 t + 8 (i / 2)] and the element to its right;
//   b[i] is B[2 t + 8 i][g] and the element below it;
//   c[i] is C[g + 8 (i / 2)][2 t + i % 2].

constexpr int kWarpSize = 32;

struct Sums {
  float at[4];
};

struct Fragments {
  unsigned a[4], b[2];
  Sums c;
};
