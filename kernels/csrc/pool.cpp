#include "pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fpq {
namespace {

// Another library may have switched this thread to flush subnormals, which would change results.
class DefaultFloatMode {
 public:
#if defined(__x86_64__)
  DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x1f80); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

struct alignas(64) Scratch {
  char bytes[kScratchBytes + kDecodedBytes];
};

struct Batch {
  const std::function<void(i64, void*)>& task;
  i64 count;
  int vacancies;  // workers that may still join; guarded by the pool's mutex
  std::atomic<int> workers{0};
  std::atomic<i64> next{0};

  void work(Scratch& scratch) {
    const DefaultFloatMode mode;
    for (i64 index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
      task(index, &scratch);
  }
};

// Waking a sleeping thread takes longer than many tasks, so a waiter polls briefly first.
template <class Ready>
void poll_briefly(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class Pool {
 public:
  void run(Batch& batch, Scratch& scratch) {
    std::unique_lock lock(mutex_);
    const int wanted = batch.vacancies;
    hire(wanted);
    open_.push_back(&batch);
    ++opened_;
    lock.unlock();
    for (int i = 0; i < wanted; ++i) wake_.notify_one();

    batch.work(scratch);
    poll_briefly([&] { return batch.workers == 0; });
    lock.lock();
    open_.erase(std::remove(open_.begin(), open_.end(), &batch), open_.end());
    left_.wait(lock, [&] { return batch.workers == 0; });
  }

 private:
  void hire(int wanted) {
    try {
      for (; hired_ < wanted; ++hired_)
        std::thread([this, scratch = std::unique_ptr<Scratch>(new Scratch)] {
          serve(*scratch);
        }).detach();
    } catch (const std::exception&) {
      // At a limit on threads or memory, those that exist do the work.
    }
  }

  void serve(Scratch& scratch) {
    for (std::unique_lock lock(mutex_);;) {
      wake_.wait(lock, [&] { return !open_.empty(); });
      Batch& batch = *open_.front();
      if (--batch.vacancies == 0) open_.erase(open_.begin());
      ++batch.workers;
      const unsigned seen = opened_;
      lock.unlock();
      batch.work(scratch);
      lock.lock();
      open_.erase(std::remove(open_.begin(), open_.end(), &batch), open_.end());
      --batch.workers;
      left_.notify_all();
      if (!open_.empty()) continue;
      lock.unlock();
      poll_briefly([&] { return opened_ != seen; });
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, left_;
  std::vector<Batch*> open_;
  std::atomic<unsigned> opened_{0};
  int hired_ = 0;
};

// Never destroyed: its threads outlive static destructors. A forked child has none of them, and
// perhaps a locked mutex, so it starts a pool of its own.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void run_tasks(i64 count, int threads, const std::function<void(i64, void*)>& task) {
  thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
  Batch batch{task, count, int(std::min<i64>(threads, count)) - 1};
  if (batch.vacancies > 0) pool().run(batch, *scratch);
  else batch.work(*scratch);
}

}  // namespace fpq
