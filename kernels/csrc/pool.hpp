// A process-wide pool of worker threads.
#pragma once

#include <functional>

#include "job.hpp"

namespace fpq {

// Calls task(index, scratch) for each index below `count`, on at most `threads` threads, the
// caller's among them. `scratch` is the running thread's own: kScratchBytes and then kDecodedBytes.
// Tasks must not throw. Safe to call from several threads at once, and in the child of a fork.
void run_tasks(i64 count, int threads, const std::function<void(i64, void*)>& task);

}  // namespace fpq
