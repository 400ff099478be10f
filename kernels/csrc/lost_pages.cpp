#include "lost_pages.hpp"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace fpq {
namespace {

std::atomic<int> lost{0};
std::uintptr_t page_bytes;

void replace_page(int number, siginfo_t* info, void*) {
  const int saved = errno;
  void* page = reinterpret_cast<void*>(std::uintptr_t(info->si_addr) & ~(page_bytes - 1));
  const bool unbacked = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (unbacked && mmap(page, page_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) {
    ++lost;
  } else {
    signal(number, SIG_DFL);
    raise(number);
  }
  errno = saved;
}

}  // namespace

void survive_lost_pages() {
  page_bytes = std::uintptr_t(sysconf(_SC_PAGESIZE));
  struct sigaction action = {};
  action.sa_sigaction = replace_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

int lost_pages() { return lost; }

}  // namespace fpq
