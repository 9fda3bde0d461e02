#pragma once

namespace fusejit::test {

/// How often this thread has called operator new.
long allocations();

}  // namespace fusejit::test
