// What a kernel built for the host asks of the runtime, which is compiled apart and unchecked.
#include "../fragments.cuh"

namespace host {

using Size = decltype(sizeof 0);

struct Dimension {
  unsigned x;
};
// None of these changes while one thread runs.
[[gnu::const]] Dimension thread_index();
[[gnu::const]] Dimension block_index();
[[gnu::const]] Dimension block_size();
[[gnu::const]] Dimension grid_size();

void barrier(const char* file, int line, const char* function);

template <typename T>
Sums mma(Fragments fragments, const char* file = __builtin_FILE(), int line = __builtin_LINE());
template <typename T>
[[gnu::const]] unsigned add_pairs(unsigned a, unsigned b);
template <typename T>
[[gnu::const]] unsigned multiply_pairs(unsigned a, unsigned b);

struct Parameter {
  Size size;
  bool is_pointer, is_writable;
};

struct Kernel {
  void (*call)(unsigned long long* values);
  const Parameter* parameters;
  Size count;
};

// Both are laid out by host_launch.py.
struct Launch;
struct Fault;

bool launch(const Kernel& kernel, const Launch& request, Fault& fault);

}  // namespace host
