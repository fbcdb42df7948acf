// The hint that a thread is only waiting, which leaves the core to its sibling thread.
#pragma once

namespace mylib::isa {

inline void spin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace mylib::isa
