// The sequences of a batch, as sequences.cuh reads them.
#pragma once

#include "templates/core/view.h"

namespace fusejit {

// Without offsets each row of the batch is a sequence. With them there is one row, and the padding
// before the first offset and after the last counts as two more sequences.
struct Sequences {
  View offsets;
  int count, length;
};

}  // namespace fusejit
