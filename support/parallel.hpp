#pragma once

#include <cstddef>
#include <functional>

namespace fusejit {

/// Calls work(0) ... work(count - 1) from several threads, and rethrows a failure.
void in_parallel(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& work);

/// `wanted`, or if that is 0, the number of cores that this process may use.
unsigned worker_count(unsigned wanted);

}  // namespace fusejit
