// How a launch ends early: with what went wrong, and where.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>

#include "interface.h"

namespace host {

struct Fault {
  // Each is -1 where none is to blame.
  std::int64_t block, thread;
  // The instruction's offset in the library, or 0.
  std::uint64_t code;
  char text[400];
};

// Where the launch is. host_launch.py runs one at a time.
static struct {
  std::int64_t block, thread;
  Fault* fault;
  sigjmp_buf exit;
} now;

[[noreturn, gnu::format(printf, 2, 3)]]
static void fail(const void* code, const char* format, ...) {
  *now.fault = {now.block, now.thread, reinterpret_cast<std::uint64_t>(code), {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(now.fault->text, sizeof now.fault->text, format, values);
  va_end(values);
  siglongjmp(now.exit, 1);
}

// While it lives, a signal that the kernel causes is passed to `report`, which must call `fail`.
class SignalTrap {
 public:
  explicit SignalTrap(void (*report)(int signal, const void* address)) {
    report_ = report;
    owner_ = pthread_self();
    // The handler needs a stack of its own, since a thread's may be what ran out.
    static char spare[64 * 1024];
    const stack_t stack{spare, 0, sizeof spare};
    sigaltstack(&stack, &old_stack_);
    struct sigaction action {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &action, &old_[i]);
  }

  ~SignalTrap() {
    restore_handlers();
    sigaltstack(&old_stack_, nullptr);
  }

 private:
  static void handle(int signal, siginfo_t* info, void*) {
    if (pthread_equal(pthread_self(), owner_)) report_(signal, info->si_addr);
    // Some other thread of the process, which now faults again into its usual handler.
    restore_handlers();
  }

  static void restore_handlers() {
    for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &old_[i], nullptr);
  }

  static constexpr int kCount = 3, kSignals[kCount] = {SIGSEGV, SIGBUS, SIGFPE};
  static inline void (*report_)(int, const void*);
  static inline pthread_t owner_;
  static inline struct sigaction old_[kCount];
  stack_t old_stack_;
};

}  // namespace host
